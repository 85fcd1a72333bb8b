"""Digests of JSON values, which identify configs and runs."""

import hashlib
import json


def hash_json(value: object) -> str:
    """Return the SHA-256 of `value` as JSON. It depends on the order of keys."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
