import pytest

from ddre_cli.commands.ratio import RATIO
from ddre_cli.sweeps.bayes_factors import compute_bayes_factors
from ddre_cli.sweeps.ranking import rank_variants

MODEL = {"log_z": -3.0, "log_z_se": 0.01, "proper_prior": True, "observations.digest": "a", "observations.count": 4}


def make_runs(*losses, problem="same"):
    return [
        {"seed": seed, "loss": loss, "kl": 0.5, "kl_se": 0.1, "problem": problem} for seed, loss in enumerate(losses)
    ]


def test_differences_are_paired_by_seed():
    rows, _ = rank_variants(
        {
            "consistently worse": make_runs(0.51, 0.61, 0.711),
            "best": make_runs(0.5, 0.6, 0.7),
            "noisy": make_runs(0.6, 0.55, 0.72),
        },
        RATIO.ranking,
    )
    assert {name: row["verdict"] for name, row in rows.items()} == {
        "best": "best",
        "consistently worse": "worse",
        "noisy": "within noise",
    }


def test_different_problems_are_not_ranked():
    assert "not ranked" in rank_variants({"a": make_runs(0.5), "b": make_runs(0.6, problem="other")}, RATIO.ranking)[1]


@pytest.mark.parametrize(
    ("changed_metrics", "expected_text"),
    [
        ({"proper_prior": False}, "improper"),
        ({"observations.digest": "b"}, "different observed"),
        ({"observations.digest": "b", "observations.count": 3}, "4 and 3"),
    ],
)
def test_incomparable_models_get_no_bayes_factors(changed_metrics, expected_text):
    models, (warning,) = compute_bayes_factors({"one": [MODEL], "two": [MODEL | changed_metrics]})
    assert models is None and expected_text in warning


def test_missing_log_z_withholds_all_probabilities():
    models, _ = compute_bayes_factors({"one": [MODEL], "two": [MODEL | {"log_z": None}]})
    assert [model["probability"] for model in models.values()] == [None, None]
