"""Finds the fastest parallel plan for a GRPO job by timing real steps, and reuses it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autotune.core.errors import AutotuneError

if TYPE_CHECKING:
    from autotune.api import apply, check, history, lookup, measure, plan, run

__all__ = ["AutotuneError", "apply", "check", "history", "lookup", "measure", "plan", "run"]


def __getattr__(name: str) -> Any:
    """The API loads on first use, so that importing the package costs nothing."""
    if name in __all__:
        return getattr(import_module("autotune.api"), name)
    raise AttributeError(f"module 'autotune' has no attribute {name!r}")
