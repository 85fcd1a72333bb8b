from pathlib import Path

from ddre_cli.commands.registry import COMMANDS
from ddre_cli.results.metric_checks import parse_check
from ddre_cli.sweeps.summary import MAX_TRIAL_WARNINGS, TrialOutcome, summarize_trials

MI = COMMANDS["mi"]


def build_outcome(name, seed, value, warnings):
    metrics = {"status": "ok", "seed": seed, "mi": value, "mi_se": 0.1, "warnings": warnings}
    return TrialOutcome(name, Path(name), {"seed": seed}, metrics)


def test_summary_shows_warnings_and_names_failing_trials():
    outcomes = [
        build_outcome("a", 0, 0.1, ["Common."]),
        build_outcome("b", 0, 0.7, ["Common.", "Rare."]),
        build_outcome("b", 1, None, ["Common."]),
    ]
    checks = [parse_check(text, "mi", MI.schema) for text in ("mi < 0.5", "mi_se < 1")]
    result = summarize_trials("sweep", MI, outcomes, checks, 0.0)
    assert result.warnings == ["Every trial: Common.", "Trial 'b, seed 0': Rare."]
    assert result.checks == {"mi < 0.5": False, "mi_se < 1": True}
    assert result.check_failures == {"mi < 0.5": ["b, seed 0", "b, seed 1"]}
    assert result.tables["summary"]["warnings"].to_list() == ["Common.", "Common. Rare.", "Common."]


def test_many_distinct_warnings_are_counted():
    outcomes = [build_outcome("a", seed, 0.1, [f"Warning {seed}."]) for seed in range(MAX_TRIAL_WARNINGS + 5)]
    warnings = summarize_trials("sweep", MI, outcomes, [], 0.0).warnings
    assert len(warnings) == MAX_TRIAL_WARNINGS + 1 and "5 more warnings" in warnings[-1]
