"""The registered discriminators and variational families.

An entry names its implementation as "module:attribute", so that a config can be validated without importing JAX.
"""

from enum import Enum, auto
from typing import NamedTuple


class AutoStage(Enum):
    """When `method: auto` fits a discriminator."""

    ALWAYS = auto()
    THOROUGH = auto()  # unless the caller needs many quick fits
    COMPLEX_TABLES = auto()  # for mi, and if the first stack has many degrees of freedom or shows a misfit
    HARD_TABLES = auto()  # only if the stack with a network still shows structure that it cannot follow
    NEVER = auto()


class DiscriminatorEntry(NamedTuple):
    """A discriminator's registration. Its name is stored in saved models."""

    implementation: str  # a `density_ratio.discriminators.base.Discriminator`
    auto_stage: AutoStage = AutoStage.NEVER
    is_method: bool = True  # whether the config key `method` accepts it


_DISCRIMINATORS = "ddre_cli.density_ratio.discriminators"

# Within a stage, the order assigns the random streams.
DISCRIMINATORS = frozendict(
    additive=DiscriminatorEntry(f"{_DISCRIMINATORS}.additive.model:ADDITIVE", AutoStage.ALWAYS),
    mlp=DiscriminatorEntry(f"{_DISCRIMINATORS}.mlp:MLP", AutoStage.COMPLEX_TABLES),
    mixture=DiscriminatorEntry(f"{_DISCRIMINATORS}.mixture:MIXTURE", AutoStage.THOROUGH),
    copula=DiscriminatorEntry(f"{_DISCRIMINATORS}.copula:COPULA", AutoStage.ALWAYS, is_method=False),
    gaussian=DiscriminatorEntry(f"{_DISCRIMINATORS}.gaussian:GAUSSIAN", AutoStage.ALWAYS),
    autoregressive=DiscriminatorEntry(f"{_DISCRIMINATORS}.autoregressive:AUTOREGRESSIVE", AutoStage.ALWAYS),
    contingency=DiscriminatorEntry(f"{_DISCRIMINATORS}.contingency:CONTINGENCY", AutoStage.ALWAYS, is_method=False),
    posterior=DiscriminatorEntry(f"{_DISCRIMINATORS}.posterior.model:POSTERIOR", AutoStage.THOROUGH),
    low_rank=DiscriminatorEntry(f"{_DISCRIMINATORS}.low_rank:LOW_RANK", AutoStage.ALWAYS, is_method=False),
    deep=DiscriminatorEntry(f"{_DISCRIMINATORS}.mlp:DEEP_MLP", AutoStage.HARD_TABLES, is_method=False),
    pruned=DiscriminatorEntry(f"{_DISCRIMINATORS}.mlp:PRUNED_MLP", AutoStage.HARD_TABLES, is_method=False),
    densities=DiscriminatorEntry(f"{_DISCRIMINATORS}.parametric_ratio:PARAMETRIC_RATIO", is_method=False),
    ulsif=DiscriminatorEntry(f"{_DISCRIMINATORS}.ulsif:ULSIF"),
    telescoping=DiscriminatorEntry(f"{_DISCRIMINATORS}.telescoping:TELESCOPING"),
    multiclass=DiscriminatorEntry(f"{_DISCRIMINATORS}.telescoping:MULTICLASS"),
)
METHOD_NAMES = ("auto", *(name for name, entry in DISCRIMINATORS.items() if entry.is_method))

_VARIATIONAL = "ddre_cli.variational"

# Each value names a `variational.base.Family`, whose `name` is the key. The key is stored in saved models.
FAMILIES = frozendict(
    mean_field=f"{_VARIATIONAL}.gaussian:MEAN_FIELD",
    full_rank=f"{_VARIATIONAL}.gaussian:FULL_RANK",
    mixture=f"{_VARIATIONAL}.gaussian:MIXTURE",
    flow=f"{_VARIATIONAL}.autoregressive_flow:FLOW",
    structured=f"{_VARIATIONAL}.structured:STRUCTURED",
    implicit=f"{_VARIATIONAL}.implicit:IMPLICIT",
)
FAMILY_NAMES = ("auto", *FAMILIES)
