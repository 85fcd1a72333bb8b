"""The trials of a sweep or a comparison. Every trial's config is validated before any starts."""

import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ddre_cli import limits
from ddre_cli.commands.registry import COMMANDS, resolve_config
from ddre_cli.commands.spec import CommandSpec
from ddre_cli.config.commands import CommandOptions, CompareConfig
from ddre_cli.config.digests import hash_json
from ddre_cli.config.overrides import apply_overrides, merge_documents
from ddre_cli.config.validation import iter_functions, resolve_existing_file, validate_config
from ddre_cli.config.yaml_loader import Document, list_examples, read_config
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.storage.run_directory import is_complete_run
from ddre_cli.string_utils import make_slug


class Trial(NamedTuple):
    """One run of a sweep or a comparison."""

    name: str  # shared by trials that differ only in their seed
    config: CommandOptions

    @property
    def directory_name(self) -> str:
        """The name of the trial's subdirectory."""
        return f"{make_slug(self.name)}-seed{self.config.seed}-{hash_json([self.name, self.config.identity])[:8]}"

    def is_finished(self, sweep_directory: Path) -> bool:
        """Whether `sweep_directory` has an intact result of this trial that is current for its inputs."""
        source_files = [function.file for function in iter_functions(self.config)]
        return is_complete_run(sweep_directory / self.directory_name, self.config.identity, source_files)


class Plan(NamedTuple):
    """The trials to run, which are all of one command."""

    command: str  # "sweep" or "compare"
    trials: list[Trial]

    @property
    def identity(self) -> str:
        """A digest of the set of trials."""
        return hash_json([self.command, *sorted(trial.directory_name for trial in self.trials)])

    @property
    def trial_spec(self) -> CommandSpec:
        """The command that each trial runs."""
        return COMMANDS[self.trials[0].config.command]

    def to_document(self, directory: Path) -> Document:
        """Return the same trials as a config for `ddre compare`, with paths relative to `directory`."""
        variants = {
            trial.name: {key: value for key, value in trial.config.to_document(directory).items() if key != "seed"}
            for trial in self.trials
        }
        return {"variants": variants, "seeds": list(dict.fromkeys(trial.config.seed for trial in self.trials))}


def _create_plan(command: str, trials: list[Trial]) -> Plan:
    if len(trial_commands := {trial.config.command for trial in trials}) > 1:
        raise BadInput(f"The variants mix {' and '.join(sorted(trial_commands))}. Compare one command at a time.")
    return Plan(command, list({trial.directory_name: trial for trial in trials}.values()))


def format_setting(value: object) -> str:
    """Return a config's `value` as compact text."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def plan_sweep(base: Document, grid: Mapping[str, Sequence[Any]], source: object) -> Plan:
    """Create a trial for each point of a grid.

    Args:
        base: The config that the grid overrides.
        grid: The values of each dotted key.
        source: The config's name in an error message.

    Returns:
        The plan, without duplicate trials.

    Raises:
        BadInput: If a trial's config is invalid, or there are too many trials.
    """
    enforce_limit(math.prod(map(len, grid.values())), limits.MAX_TRIALS, "trials", "Use a smaller grid.")
    trials = []
    for values in itertools.product(*grid.values()):
        overrides = dict(zip(grid, values))
        name = " ".join(f"{key}={format_setting(value)}" for key, value in overrides.items() if key != "seed")
        config = resolve_config(apply_overrides(base, overrides), f"{source} with {name}" if name else source)
        trials.append(Trial(name or "base", config))
    return _create_plan("sweep", trials)


def _read_base_document(base: object, source: object, *, allow_bundled: bool) -> Document:
    if base is None or isinstance(base, Mapping):
        return dict(base or {})
    try:
        return read_config(resolve_existing_file(base))
    except BadInput:
        raise
    except ValueError as error:
        if isinstance(base, str) and allow_bundled and base in list_examples():
            return read_config(list_examples()[base])
        raise BadInput(f"{source}: base: {error}.") from None


def plan_comparison(
    document: Document,
    source: object,
    transform_variant: Callable[[Document], Document] = dict,
    *,
    allow_bundled: bool = True,
) -> Plan:
    """Create a trial for each variant and seed of a comparison.

    Args:
        document: A config with the keys of `CompareConfig`.
        source: Its name in an error message.
        transform_variant: Applied to each variant, after merging it with the base.
        allow_bundled: Whether `base` may name a bundled example.

    Returns:
        The plan, without duplicate trials.

    Raises:
        BadInput: If a trial's config is invalid, or there are too many trials.
    """
    seeds = validate_config(CompareConfig, document, source).seeds
    base = _read_base_document(document.get("base"), source, allow_bundled=allow_bundled)
    variants = document["variants"]
    enforce_limit(len(variants) * len(seeds or [0]), limits.MAX_TRIALS, "trials", "Use fewer variants or seeds.")
    trials = []
    for name, patch in variants.items():
        variant = transform_variant(merge_documents(base, patch or {}))
        for seed in seeds or [variant.get("seed", 0)]:
            trials.append(Trial(str(name), resolve_config(variant | {"seed": seed}, f"{source}: variant '{name}'")))
    return _create_plan("compare", trials)
