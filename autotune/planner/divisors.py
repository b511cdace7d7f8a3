"""Divisibility, for generating sizes and for naming the sizes that would work."""

from collections.abc import Iterable
from functools import lru_cache
from math import isqrt

_MOST_NAMED = 8


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    small = [size for size in range(1, isqrt(max(number, 0)) + 1) if number % size == 0]
    return tuple(sorted({*small, *(number // size for size in small)}))


def divides(size: int, number: int) -> bool:
    return size > 0 and number % size == 0


def one_of(sizes: Iterable[int], near: int = 1) -> str:
    """Such as "1, 2 or 4". Of a long list, only the sizes closest to `near`."""
    closest = sorted(sizes, key=lambda size: abs(size - near))[:_MOST_NAMED]
    *others, last = map(str, sorted(closest) or [1])
    return f"{', '.join(others)} or {last}" if others else last
