"""The config of `ddre sbi`."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from ddre_cli import limits
from ddre_cli.config.commands import CommandOptions, FileKeys
from ddre_cli.config.targets import Data, Parameters
from ddre_cli.config.validation import Count, File, FunctionName, Names


class SbiOptions(FileKeys, CommandOptions):
    """The config of `sbi`, without its tables and its simulator."""

    command: ClassVar[str] = "sbi"
    parameters: Parameters | None = None
    simulation_count: Annotated[Count, Field(ge=limits.MIN_SAMPLE_ROWS, le=limits.MAX_SIMULATIONS)] | None = None
    ignore: Names | None = None
    sample_count: Annotated[Count, Field(le=limits.MAX_SIMULATIONS)] | None = None
    scheduler: str | None = None

    def check_inputs(self, *, has_prior_samples: bool, has_simulator: bool, has_simulations: bool) -> None:
        """Raise ValueError unless there is one prior and one source of simulations."""
        if bool(self.parameters) == has_prior_samples:
            raise ValueError("give the prior as either 'parameters' or 'prior_samples'")
        if has_simulator == has_simulations:
            raise ValueError("give either 'simulator', a function, or 'simulations', a table")
        if has_simulations and (self.simulation_count or self.scheduler):
            raise ValueError("'simulation_count' and 'scheduler' require a 'simulator'. Remove them")


class SbiConfig(SbiOptions):
    """The posterior and the evidence of a simulator's parameters, for each observation."""

    prior_samples: File | None = None
    simulator: FunctionName | None = None
    simulations: File | None = None
    observations: Data

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        self.check_inputs(
            has_prior_samples=self.prior_samples is not None,
            has_simulator=self.simulator is not None,
            has_simulations=self.simulations is not None,
        )
        return self
