"""The status of a run."""

from enum import StrEnum


class Status(StrEnum):
    """Whether a run's estimate can be quoted. The values are stored in metrics.json."""

    OK = "ok"  # the estimate and its standard error hold
    EXTRAPOLATED = "extrapolated"  # the estimate assumes that fitted densities hold where there are no rows
    UNRELIABLE = "unreliable"  # the estimate is withheld, and only bounds are given
    FAILED = "failed"  # a trial of a sweep or comparison failed
