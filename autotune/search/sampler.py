"""The search as an Optuna sampler."""

from typing import Any

from optuna import Study
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from autotune.core.plan import Plan
from autotune.search.search import Search

# Ranges are fixed and wide, since Optuna refuses a value outside them.
_MOST = 2**31
_MAY_BE_ZERO = ("token_budget", "forward_token_budget", "recompute_layers", "zero_stage")
_WORDS = {"recompute": ("none", "selective", "full"), "cp_algorithm": ("ulysses", "ring")}


def parameters(plan: Plan) -> dict[str, Any]:
    """Lists of layers are no parameters: Optuna could never add to their choices."""
    return {name: value for name, value in plan.settings().items() if not isinstance(value, tuple)}


def distributions(plan: Plan) -> dict[str, BaseDistribution]:
    return {name: _distribution(name, value) for name, value in parameters(plan).items()}


def _distribution(name: str, value: object) -> BaseDistribution:
    setting = name.partition(".")[2]
    if setting in _WORDS:
        return CategoricalDistribution(_WORDS[setting])
    if isinstance(value, bool):
        return CategoricalDistribution((False, True))
    if setting == "gpu_memory_utilization":
        return FloatDistribution(0, 1)
    return (
        IntDistribution(0, _MOST)
        if setting in _MAY_BE_ZERO
        else IntDistribution(1, _MOST, log=True)
    )


class PlanSampler(BaseSampler):
    """Samples one whole plan, which is always valid and untried."""

    def __init__(self, search: Search) -> None:
        self.search = search

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        plan = self.search.propose()
        return distributions(plan) if plan else {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        plan = self.search.propose()
        return parameters(plan) if plan else {}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise RuntimeError(f"{param_name} cannot be chosen apart from the rest of a plan")
