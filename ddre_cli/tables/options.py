"""Options that override what is inferred from a file."""

from typing import NamedTuple

_SEPARATOR_NAMES = frozendict({"tab": "\t", "\\t": "\t", "space": " "})


class FileOptions(NamedTuple):
    """The config keys `separator`, `encoding` and `sheet`. None means that the value is inferred from the file."""

    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def get_separator(self) -> str | None:
        """Return `separator` as one character, or None if it is not set."""
        return self.separator and _SEPARATOR_NAMES.get(self.separator.lower(), self.separator)


def merge_file_options(*blocks: object) -> FileOptions:
    """Return the file options in which each key has its value from the first of the config `blocks` that sets it."""
    candidates = ([getattr(block, key) for block in blocks] for key in FileOptions._fields)
    return FileOptions(*(next((value for value in values if value is not None), None) for values in candidates))


def suggest_key(options: FileOptions | None, key: str, example: str) -> str:
    """Return a sentence that suggests a file option, to append to an error message.

    Args:
        options: The caller's file options. None means that it accepts none, and the result is then empty.
        key: The option's name.
        example: A value for the option.
    """
    return "" if options is None else f" Or set '{key}', such as --{key} {example}."
