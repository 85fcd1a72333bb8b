"""The registered commands. To add one, define a `CommandSpec` in a new module and list it in `COMMANDS`."""

import copyreg
from typing import Any

from ddre_cli.commands.elbo import ELBO
from ddre_cli.commands.mi import MI
from ddre_cli.commands.ratio import RATIO
from ddre_cli.commands.sbi import SBI
from ddre_cli.commands.spec import CommandSpec
from ddre_cli.errors import BadInput
from ddre_cli.results.schema import ResultSchema
lazy from ddre_cli.config.commands import CommandOptions, CompareConfig
lazy from ddre_cli.config.json_schema import build_union_schema
lazy from ddre_cli.config.validation import validate_config
lazy from ddre_cli.config.yaml_loader import Document

COMMANDS: dict[str, CommandSpec] = {spec.name: spec for spec in (RATIO, ELBO, MI, SBI)}


def _get_schema(command: str) -> ResultSchema:
    return COMMANDS[command].schema


def _reduce_schema(schema: ResultSchema) -> tuple[Any, ...]:
    """Pickle a command's schema by the command's name, since its functions may be lambdas."""
    names = [name for name, spec in COMMANDS.items() if spec.schema is schema]
    return (_get_schema, (names[0],)) if names else (ResultSchema, tuple(schema))


copyreg.pickle(ResultSchema, _reduce_schema)


def validate_spec(spec: CommandSpec) -> None:
    """Raise TypeError if `spec` names a config key or a metric that its own types do not declare."""
    config_type = spec.get_config_type()
    if getattr(config_type, "command", None) != spec.name:
        raise TypeError(f"{config_type.__name__}.command must be '{spec.name}'.")
    keys = {*spec.identifying_keys, *spec.method_keys, *(shortcut.key.partition(".")[0] for shortcut in spec.shortcuts)}
    if unknown := keys - set(config_type.model_fields):
        raise TypeError(f"The command '{spec.name}' names the keys {sorted(unknown)}, which its config type lacks.")
    if not spec.identifying_keys:
        raise TypeError(f"The command '{spec.name}' needs at least one of identifying_keys.")
    rule = spec.ranking
    metrics = {rule.primary_metric, *rule.fit_metrics, *([f"{rule.primary_metric}_se"] * rule.has_sampling_error)}
    if unknown := metrics - set(spec.schema.list_scalar_names()):
        raise TypeError(f"The command '{spec.name}' ranks by {sorted(unknown)}, which its metrics do not declare.")


def _infer_command(document: Document, expected_command: str | None) -> str | None:
    """Return the command with the most identifying keys in `document`, preferring `expected_command`."""
    if "variants" in document:
        return "compare"
    counts = {name: sum(key in document for key in spec.identifying_keys) for name, spec in COMMANDS.items()}
    if counts.get(expected_command or "") or not any(counts.values()):
        return expected_command
    return max(counts, key=counts.__getitem__)


def resolve_config(document: Document, source: object, command: str | None = None) -> CommandOptions:
    """Validate the config of a single run.

    Args:
        document: The parsed config.
        source: Its name in an error message.
        command: The command that it must be for. By default, this is inferred from its keys.

    Returns:
        An instance of the command's config type.

    Raises:
        BadInput: If `document` is invalid, or is for another command.
    """
    inferred = _infer_command(document, command)
    if inferred is None:
        choices = ", or ".join(" and ".join(map(repr, spec.identifying_keys)) for spec in COMMANDS.values())
        raise BadInput(f"{source}: this config matches no command. Give it {choices}.")
    if inferred not in COMMANDS or inferred != (command or inferred):
        raise BadInput(f"{source}: this is a config for `ddre {inferred}`. Run that command.")
    return validate_config(COMMANDS[inferred].get_config_type(), document, source)


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of the config of any command, or of a comparison."""
    return build_union_schema([*(spec.get_config_type() for spec in COMMANDS.values()), CompareConfig])
