"""The reader of UAI files."""

import numpy as np
import pytest

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.targets.uai import read_uai

MODEL = "MARKOV\n3\n2 2 3\n2\n1 0\n2 2 1\n\n2\n0.5 2\n\n6\n1 2\n3 4\n5 0\n"
EXPECTED = np.array([0.5, 2])[:, None, None] * np.array([[1, 2], [3, 4], [5, 0]]).T


def read_table(tmp_path, model, evidence=None):
    paths = [tmp_path / "m.uai", *([] if evidence is None else [tmp_path / "m.evid"])]
    for path, text in zip(paths, (model, evidence)):
        path.write_bytes(text.encode())
    return np.exp(read_uai(*paths).compute_log_prob(np.argwhere(np.ones((2, 2, 3))))).reshape(2, 2, 3)


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        "\ufeff" + MODEL.replace("\n", "\r\n"),
        MODEL.replace("MARKOV", "bayes # a comment"),
        MODEL.replace("\n", "\t"),
    ],
)
def test_last_variable_of_a_scope_changes_fastest(tmp_path, model):
    np.testing.assert_allclose(read_table(tmp_path, model, ""), EXPECTED)


@pytest.mark.parametrize("evidence", ["1 2 1", "1\n1 2 1\n"])
def test_evidence_excludes_the_other_values(tmp_path, evidence):
    np.testing.assert_allclose(read_table(tmp_path, MODEL, evidence), EXPECTED * [0, 1, 0])


@pytest.mark.parametrize(
    ("model", "evidence", "message"),
    [
        ("", None, "m.uai, line 1, column 1: expected MARKOV or BAYES, but found the end of the file"),
        (MODEL.replace("2 2 3", "2 0 3"), None, "line 3, column 3: expected the cardinality of variable 1"),
        (MODEL.replace("2 2 1", "2 2 3"), None, "line 6, column 5: expected a variable of factor 1"),
        (MODEL.replace("2 2 1", "2 2 2"), None, "line 6, column 5: .* does not already have"),
        (MODEL.replace("\n6\n", "\n5\n"), None, r"line 11, column 1: .* entries of factor 1 \(6\), but found '5'"),
        (MODEL.replace("3 4", "3 -4"), None, "line 13, column 3: expected an entry of factor 1"),
        (MODEL.replace("3 4", "nan 4"), None, "line 13, column 1: .* found 'nan'"),
        (MODEL.replace("5 0\n", "5\n"), None, "line 14, column 2: .* found the end of the file"),
        (MODEL + "7", None, "line 15, column 1: expected the end of the file"),
        (f"MARKOV\n{limits.MAX_DISCRETE_VARIABLES + 1}", None, "line 2, column 1: .* from 1 to 20,000"),
        ("MARKOV 3 999 999 999\n1\n3 0 1 2", None, "line 3, column 7: .* 10,000,000 table entries"),
        (MODEL, "1 2 3", "m.evid, line 1, column 5: expected the value of variable 2"),
        (MODEL, "2 0 1 0 1", "m.evid, line 1, column 7: .* not already observed"),
        (MODEL, "2\n1 0 1\n1 1 0 0", "m.evid, line 1, column 1: expected the number of evidence sets"),
    ],
)
def test_fault_is_reported_with_its_position(tmp_path, model, evidence, message):
    with pytest.raises(BadInput, match=message):
        read_table(tmp_path, model, evidence)
