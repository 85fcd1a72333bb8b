"""`ddre apply` and `ddre sample`, which use the model in a run directory."""

from pathlib import Path

from ddre_cli.commands.registry import COMMANDS
from ddre_cli.config.commands import FileKeys
from ddre_cli.config.validation import validate_config
from ddre_cli.progress import report_progress
from ddre_cli.results.model_operations import build_scorer, iter_sample_chunks
from ddre_cli.results.schema import ModelCodec, SampleRequest
from ddre_cli.storage.model_files import SavedModel, read_model
from ddre_cli.storage.run_directory import check_output_file, read_metrics
from ddre_cli.tables.options import merge_file_options
from ddre_cli.tables.readers import read_chunks
from ddre_cli.tables.writers import escape_formulas, write_chunks


def _read_codec_and_model(run_directory: Path) -> tuple[ModelCodec | None, SavedModel | None]:
    report_progress("Loading the model", 0.0)
    spec = COMMANDS.get(str(read_metrics(run_directory).get("command")))
    codec = spec.schema.model_codec if spec else None
    return codec, read_model(run_directory) if codec else None


def apply_to_file(run_directory: Path, data_path: Path, output_path: Path, **file_options: str | None) -> int:
    """Score a table with a saved model.

    Args:
        run_directory: The run that has the model.
        data_path: The table.
        output_path: The file to write, with each record of the table and the model's outputs.
        **file_options: `separator`, `encoding` and `sheet`.

    Returns:
        The number of rows written.

    Raises:
        BadInput: If the run has no such model, the table is invalid, or `output_path` is an input.
    """
    options = merge_file_options(validate_config(FileKeys, file_options, "the options"))
    codec, model = _read_codec_and_model(run_directory)
    check_output_file(output_path, run_directory, data_path, *(model.locations.values() if model else ()))
    score_table = build_scorer(codec, model)
    report_progress("Scoring rows", 0.1)
    return write_chunks(map(score_table, read_chunks(data_path, options)), output_path)


def sample_to_file(run_directory: Path, request: SampleRequest, output_path: Path) -> int:
    """Sample from a saved model.

    Args:
        run_directory: The run that has the model.
        request: The number of samples, and their seed.
        output_path: The file to write.

    Returns:
        The number of rows written.

    Raises:
        BadInput: If the run has no such model, or `output_path` is an input.
    """
    codec, model = _read_codec_and_model(run_directory)
    check_output_file(output_path, run_directory, *(model.locations.values() if model else ()))
    report_progress("Sampling", 0.1)
    return write_chunks(map(escape_formulas, iter_sample_chunks(codec, model, request)), output_path)
