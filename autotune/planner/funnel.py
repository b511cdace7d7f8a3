"""How many candidates each rule removed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from autotune.core.problem import Problem

T = TypeVar("T")


@dataclass
class Removed:
    candidates: str  # what was counted, such as "training layouts"
    rule: str
    count: int
    example: str  # the rule's reason for the first candidate that it removed


class Funnel:
    """A candidate counts against the first rule that it breaks."""

    def __init__(self) -> None:
        self._removed: dict[tuple[str, str], Removed] = {}

    @property
    def removed(self) -> tuple[Removed, ...]:
        return tuple(self._removed.values())

    def note(self, candidates: str, rule: str, example: str, count: int = 1) -> None:
        if known := self._removed.get((candidates, rule)):
            known.count += count
        elif count:
            self._removed[candidates, rule] = Removed(candidates, rule, count, example)

    def sift(
        self,
        candidates: str,
        problem: Problem,
        plans: Iterable[T],
        rules: Sequence[Callable[[Problem, T], str | None]],
    ) -> list[T]:
        passed = []
        for plan in plans:
            for rule in rules:
                if reason := rule(problem, plan):
                    self.note(candidates, rule_name(rule), reason)
                    break
            else:
                passed.append(plan)
        return passed


def rule_name(rule: object) -> str:
    return str(getattr(getattr(rule, "func", rule), "__name__", "trainer_rule")).lstrip("_")
