"""The JSON Schema of the configs, for editors."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ddre_cli.config.validation import ConfigModel


class _SchemaGenerator(GenerateJsonSchema):
    """Translates bounds declared after a validator, which pydantic emits under its own names, such as `ge`."""

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        keywords = self.ValidationsMapping.numeric
        return {keywords.get(key, key): value for key, value in super().generate_inner(schema).items()}


def build_union_schema(config_types: Iterable[type[ConfigModel]]) -> dict[str, Any]:
    """Return the JSON Schema that accepts any one of `config_types`."""
    schema = TypeAdapter(reduce(operator.or_, config_types)).json_schema(schema_generator=_SchemaGenerator)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "ddre config", **schema}
