"""Encoding detection, and the normalization, escaping and listing of user-supplied strings."""

import math
import re
import unicodedata
from collections.abc import Sequence

lazy import charset_normalizer

from ddre_cli.errors import BadInput

MAX_SLUG_LENGTH = 48
MAX_SHOWN_NAMES = 12


def detect_encoding(sample: bytes, source: object, advice: str = "") -> str:
    """Return the codec of a file.

    Args:
        sample: Bytes from the file.
        source: The file's name in an error message.
        advice: Appended to the error message.

    Raises:
        BadInput: If no supported codec decodes `sample`.
    """
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=["utf_8", "utf_16", "utf_16_le", "cp1252"], threshold=math.inf, preemptive_behaviour=False
    )
    # The library ranks by resemblance to prose, which penalizes symbols. Valid UTF-8 without NUL is no coincidence.
    match = min(matches, key=lambda each: b"\0" in sample or "utf_8" not in each.could_be_from_charset, default=None)
    if match is None:
        raise BadInput(f"{source}: this is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.{advice}")
    return "utf_8_sig" if "utf_8" in match.could_be_from_charset else match.encoding


def normalize_name(name: str) -> str:
    """Return `name` in NFC form, with whitespace collapsed and zero-width characters removed."""
    return " ".join(re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", name)).split())


def escape_control_characters(text: object) -> str:
    """Return `text` with control and bidirectional characters escaped, so that a terminal does not interpret them."""
    pattern = "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], str(text))


def format_names(names: Sequence[str | int], max_count: int = MAX_SHOWN_NAMES) -> str:
    """Join the first `max_count` of `names`, with text in quotes, and count the others."""
    shown = (f"'{name}'" if isinstance(name, str) else str(name) for name in names[:max_count])
    hidden_count = len(names) - max_count
    return ", ".join(shown) + f" and {hidden_count} more" * (hidden_count > 0)


def make_slug(text: str) -> str:
    """Return a shortened form of `text` that is safe in a file name."""
    return re.sub(r"[^\w=.,-]+", "_", text).strip("._-")[:MAX_SLUG_LENGTH] or "run"
