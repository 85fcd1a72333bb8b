"""When an estimator stops. Work is estimated from operation counts, so that a seed fixes the result."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from ddre_cli.discrete import thresholds


class StoppingRule(NamedTuple):
    """The standard error and the wall time in seconds at which to stop. None is the default."""

    target_se: float | None = None
    time_limit: float | None = None


@dataclass
class WorkBudget:
    """The goal of an estimator, and the work that remains to it.

    Attributes:
        target_se: The standard error of log Z at which to stop.
        seconds: The remaining work, in estimated seconds of one core.
        deadline: The `time.monotonic` after which no further work starts.
    """

    target_se: float
    seconds: float
    deadline: float

    @classmethod
    def create(cls, rule: StoppingRule, sweep_seconds: float) -> WorkBudget:
        """Return the budget of `rule`, for a target on which one sweep of one chain takes `sweep_seconds`."""
        seconds = thresholds.WORK_SWEEP_COUNT * sweep_seconds
        seconds = min(max(seconds, thresholds.MIN_WORK_SECONDS), thresholds.MAX_WORK_SECONDS)
        seconds = rule.time_limit or seconds * (thresholds.TARGET_SE_WORK_FACTOR if rule.target_se else 1)
        deadline = time.monotonic() + (rule.time_limit or math.inf)
        return cls(rule.target_se or thresholds.TARGET_STANDARD_ERROR, seconds, deadline)

    def can_afford(self, seconds: float) -> bool:
        """Whether work of `seconds` may start."""
        return seconds <= self.seconds and time.monotonic() < self.deadline
