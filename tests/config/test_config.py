import json
import re

import pytest

from ddre_cli import BadInput, limits
from ddre_cli.commands.registry import build_json_schema, resolve_config
from ddre_cli.config import commands
from ddre_cli.config.overrides import apply_override, merge_documents, split_values
from ddre_cli.config.yaml_loader import list_examples, parse_yaml, read_config
from ddre_cli.config.yaml_writer import dump_yaml
from ddre_cli.sweeps.trials import plan_comparison

RATIO_CONFIG = "q: {type: normal, loc: 1}\np: {type: normal}\n"


def resolve_yaml(text):
    return resolve_config(parse_yaml(text, "c.yaml"), "c.yaml")


def test_scalars_follow_yaml_1_2():
    assert parse_yaml("[1e-3, no, 010, 2026-03-01, 1:30, true]", "") == [1e-3, "no", 10, "2026-03-01", "1:30", True]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (RATIO_CONFIG + "train: {lerning_rate: 1}", "train.*lerning_rate.*learning_rate"),
        (RATIO_CONFIG + "seed: 1\nseed: 2", "line 4.*'seed' is given twice"),
        (RATIO_CONFIG + "method: mpl", "method.*Did you mean 'mlp'"),
        (RATIO_CONFIG + "seed: true", "seed.*number"),
        (RATIO_CONFIG + "train: {steps: 0}", "train.steps"),
        ("q: {type: normal}", "'p' is missing"),
        ("q: {type: nromal}\np: {type: normal}", "q.*Did you mean 'normal'"),
        ("q: {type: normal, loc: [0, 1], scale: [1, 1, 1]}\np: {type: normal}", "dimensions disagree"),
        ("q: {type: file, path: absent.csv}\np: {type: normal}", "q.path.*absent.csv"),
        ("q: {type: normal, n: 1e12}\np: {type: normal}", "q.n"),
        ("target: {type: model, parameters: {a: {prior: Normal(0, 1)}}}", "needs quotes"),
        ("target: {type: funnel}\ncontrast: prior", "implicit"),
        ("q:\n\ttype: normal", "line 2.*spaces"),
        ("q: " + "[" * 500, "nesting"),
        ("q: &a [*a]", "nesting"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9)), "aliases"),
    ],
)
def test_invalid_config_error_names_the_cause(text, pattern):
    with pytest.raises(BadInput, match=f"c.yaml.*{pattern}"):
        resolve_yaml(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_config_with_windows_encoding_and_newlines(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(RATIO_CONFIG + "ignore: [Größe]\n", encoding, newline="\r\n")
    assert read_config(tmp_path / "c.yaml")["ignore"] == ["Größe"]


def test_merge_override_and_split():
    base = {"q": {"type": "normal", "loc": 1}, "train": {"steps": 5, "hidden": [8, 8]}, "seed": 1}
    patch = {"q": {"type": "uniform"}, "train": {"hidden": [4]}, "seed": None}
    assert merge_documents(base, patch) == {"q": {"type": "uniform"}, "train": {"steps": 5, "hidden": [4]}}
    assert apply_override(base, "train.hidden.1", 2)["train"] == {"steps": 5, "hidden": [8, 2]}
    assert split_values("[8],[16,16],Normal(0, 1),'a,b'") == ["[8]", "[16,16]", "Normal(0, 1)", "'a,b'"]


def test_identity_depends_on_content_and_not_location(tmp_path):
    def compute_identity(directory, rows):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "t.csv").write_text(rows)
        (tmp_path / directory / "c.yaml").write_text("{data: t.csv, x: a, y: b}")
        return resolve_config(read_config(tmp_path / directory / "c.yaml"), "").identity

    assert (
        compute_identity("one", "a,b\n1,2\n")
        == compute_identity("two", "a,b\n1,2\n")
        != compute_identity("three", "a,b\n1,3\n")
    )


@pytest.mark.parametrize("name", list_examples())
def test_example_resolves_and_round_trips(name, tmp_path):
    document = read_config(list_examples()[name])
    for config in (
        [trial.config for trial in plan_comparison(document, name).trials]
        if "variants" in document
        else [resolve_config(document, name)]
    ):
        reparsed = parse_yaml(dump_yaml(config.to_document(tmp_path)), name, tmp_path)
        assert resolve_config(reparsed, name).identity == config.identity


def test_identity_covers_transitive_imports_and_the_version(tmp_path, monkeypatch):
    def compute_identity():
        return resolve_yaml(f"target: {{type: numpyro, function: '{tmp_path / 'model.py'}:model'}}").identity

    (tmp_path / "package").mkdir()
    sources = {
        "model.py": "import numpy, package.priors",
        "package/__init__.py": "",
        "package/priors.py": "def get_scale():\n    from . import scales",
        "package/scales.py": "from constants import SCALE",
        "constants.py": "import model",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    identities = {compute_identity()}
    (tmp_path / "unused.py").write_text("")
    assert compute_identity() in identities
    for name, source in sources.items():
        (tmp_path / name).write_text(source + "\n")
        identities.add(compute_identity())
    monkeypatch.setattr(commands, "version", lambda name: "99")
    assert len(identities | {compute_identity()}) == len(sources) + 2


def test_schema_uses_json_schema_keywords_for_bounds():
    schema = build_json_schema()
    assert not re.search(r'"(gt|ge|lt|le)":', json.dumps(schema))
    train = schema["$defs"]["Train"]["properties"]
    assert train["learning_rate"]["anyOf"][0] == {"type": "number", "exclusiveMinimum": 0}
    assert train["batch_size"]["anyOf"][0] == {"type": "integer", "minimum": 2, "maximum": limits.MAX_BATCH_SIZE}
