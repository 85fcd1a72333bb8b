"""Serialization of a config to YAML that `yaml_loader` reads back unchanged."""

import json

import yaml

from ddre_cli.config.yaml_loader import Document

LINE_WIDTH = 100


class _Dumper(yaml.SafeDumper):
    """Quotes strings such as `1e3`, which YAML 1.1 leaves bare and `parse_yaml` would read as a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if data[:1] in set("0123456789+-.") else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(document: Document) -> str:
    """Return `document` as YAML, with its keys in order."""
    json_value = json.loads(json.dumps(document))  # converts tuples and subclasses of str
    return yaml.dump(
        json_value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=LINE_WIDTH
    )
