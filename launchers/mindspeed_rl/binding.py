"""Rules here also read the config's own keys, which the planner does not pass."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
Source = TypeVar("Source")


def bound(
    source: Source, *rules: Callable[Concatenate[Source, P], str | None]
) -> tuple[Callable[P, str | None], ...]:
    """The rules with their first argument filled in, under their own names."""
    return tuple(update_wrapper(partial(rule, source), rule) for rule in rules)


def divisors(number: int, limit: int | None = None) -> str:
    """For messages: `1, 2 or 4`. Only the largest few of many."""
    sizes = [str(n) for n in range(1, min(number, limit or number) + 1) if number % n == 0][-6:]
    return " or ".join(filter(None, [", ".join(sizes[:-1]), *sizes[-1:]]))
