"""The exceptions that end a run without a result."""

import difflib
from collections.abc import Iterable

MIN_SUGGESTION_SIMILARITY = 0.5
MAX_LISTED_NAMES = 20


class DdreError(Exception):
    """An error whose message is written for the user."""

    exit_status = 1


class BadInput(DdreError, ValueError):
    """The config, a table or an option is invalid. The message names the location, the cause and the fix."""

    exit_status = 2


class RunFailed(DdreError, RuntimeError):
    """The input was valid, but the run could not finish."""


def make_write_error(path: object, cause: object) -> RunFailed:
    """Return the error for a write to `path` that failed because of `cause`."""
    return RunFailed(f"{path}: can't be written ({cause}). Free some disk space, or choose another --out.")


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name` among `known_names`, or else lists them."""
    by_folded_name = {str(known).casefold(): str(known) for known in known_names}
    if matches := difflib.get_close_matches(name.casefold(), by_folded_name, n=1, cutoff=MIN_SUGGESTION_SIMILARITY):
        return f"Did you mean '{by_folded_name[matches[0]]}'?"
    names = list(by_folded_name.values())
    ellipsis = ", ..." if len(names) > MAX_LISTED_NAMES else ""
    return f"Choose from: {', '.join(names[:MAX_LISTED_NAMES])}{ellipsis}." if names else ""
