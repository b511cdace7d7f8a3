"""How the time model's errors, in log seconds, hang together between plans and between studies."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.planner.time_constants import Array
from autotune.search.batch import Component
from autotune.search.timings import Series

# Standard deviations of an error that...
_LEVEL = 0.3  # all plans share
_SETTING = 0.04  # goes with one setting
_NEARBY = 0.04  # goes with a mix of settings
_PLAN = 0.015  # belongs to one plan alone
_NOISE = 0.01  # belongs to one run

# Training is well understood; how weights move between engines is up to each trainer.
_SCALE: dict[Component, float] = {"update": 1, "log_probs": 1.2, "rollout": 1.5, "reshard": 4}
_PROBE_IN_UPDATE = 0.5  # a probe shows some of the update's errors, and as many of its own
_BETWEEN_STUDIES = 0.6  # the correlation of errors
_ROUGHNESS = {0.6: 0.25, 1.0: 0.4, 2.0: 0.25, 4.0: 0.1}  # factors on all the above, and chances
_WILD_CHANCE = 0.1
_WILD_SLOWDOWN = 0.7  # the mean, in log seconds
_IGNORED = 1e3  # the variance that silences a timing


class Residuals:
    """Learns from the timings how rough the errors are, which are wild, and whom to trust."""

    def __init__(
        self,
        series: Sequence[Series],
        shares: Sequence[dict[Component, float]],
        missed: Array,
        trust: Sequence[float],
    ) -> None:
        """`missed` is measured less modelled, with a row for each prior draw of the constants."""
        timings = [(one, timing) for one in series for timing in one.timings]
        self._studies = np.array([one.study for one, _ in timings], dtype=int)
        self._members = _members(series, shares)
        self._roughness = 1.0
        self.covariance = np.zeros((len(timings), len(timings)))
        if not timings:
            return

        rough = np.eye(len(timings)) * _NOISE**2
        level = np.zeros_like(rough)
        for component, (rows, weights, points) in self._members.items():
            same = self._studies[rows, None] == self._studies[rows]
            scale = np.outer(weights, weights) * np.where(same, 1, _BETWEEN_STUDIES)
            rough[np.ix_(rows, rows)] += scale * _kernel(component, points, points)
            level[np.ix_(rows, rows)] += scale * _LEVEL**2
        noise = np.diag([timing.noise**2 for _, timing in timings])
        mean = missed.mean(axis=0)
        known = (missed - mean).T @ (missed - mean) / len(missed) + level + noise

        fits = {
            factor: _with_wild_timings(mean, known + factor**2 * rough) for factor in _ROUGHNESS
        }
        evidence = np.array([np.log(_ROUGHNESS[factor]) + fit[1] for factor, fit in fits.items()])
        chances = np.exp(evidence - evidence.max())
        self._roughness = float(np.exp(np.average(np.log(list(fits)), weights=chances)))
        rough *= self._roughness**2
        silenced = self._distrusted(mean, known + rough, trust) * _IGNORED
        wild, _ = _with_wild_timings(mean, known + rough + np.diag(silenced))
        self.covariance = level + noise + rough + np.diag(wild + silenced)

    def among(self, component: Component, points: Array) -> Array:
        """The covariance between plans of the study under way."""
        return _LEVEL**2 + self._roughness**2 * _kernel(component, points, points)

    def with_timings(self, component: Component, points: Array) -> Array:
        """The covariance of such plans, in rows, with every timing."""
        shared = np.zeros((len(points), len(self._studies)))
        if component in self._members:
            rows, weights, seen = self._members[component]
            scale = weights * np.where(self._studies[rows] == 0, 1, _BETWEEN_STUDIES)
            kernel = _LEVEL**2 + self._roughness**2 * _kernel(component, points, seen)
            shared[:, rows] = scale * kernel
        return shared

    def _distrusted(
        self, mean: Array, covariance: Array, trust: Sequence[float]
    ) -> NDArray[np.bool_]:
        """Timings of earlier studies that make this one's less likely than it is without them."""

        def evidence(*studies: int) -> float:
            rows = np.isin(self._studies, studies)
            return _with_wild_timings(mean[rows], covariance[np.ix_(rows, rows)])[1]

        poor = [
            study
            for study, chance in enumerate(trust, start=1)
            if evidence(0, study) - evidence(study) - evidence(0) < np.log((1 - chance) / chance)
        ]
        return np.isin(self._studies, poor)


def _members(
    series: Sequence[Series], shares: Sequence[dict[Component, float]]
) -> dict[Component, tuple[list[int], Array, Array]]:
    """For each component: the timings that hold it, its share of each, and their plans' points."""
    found: dict[Component, list[tuple[int, float, Array]]] = {}
    index = 0
    for one in series:
        needed = {component for timing in one.timings for component in timing.components}
        points = {component: one.batch.features(component, one.lengths) for component in needed}
        for timing in one.timings:
            for component, share in shares[index].items():
                point = points[component][timing.row]
                found.setdefault(component, []).append((index, share, point))
                if component == "probe":
                    found.setdefault("update", []).append((index, _PROBE_IN_UPDATE, point))
            index += 1
    return {
        component: ([m[0] for m in ms], np.array([m[1] for m in ms]), np.array([m[2] for m in ms]))
        for component, ms in found.items()
    }


def _kernel(component: Component, left: Array, right: Array) -> Array:
    by_setting, nearby = np.zeros((len(left), len(right))), np.ones((len(left), len(right)))
    for mine, theirs in zip(left.T, right.T, strict=True):
        if mine.min() == mine.max() == theirs.min() == theirs.max():
            by_setting += 1
            continue
        values, positions = np.unique(mine, return_inverse=True)
        likeness = np.exp(-0.5 * (values[:, None] - theirs) ** 2)[positions]
        by_setting += likeness
        nearby *= likeness
    kernel = _SETTING**2 * by_setting + _NEARBY**2 * nearby + _PLAN**2 * (nearby == 1)
    return kernel * _SCALE.get(component, 1) ** 2


def _with_wild_timings(missed: Array, covariance: Array) -> tuple[Array, float]:
    """Extra variance for each timing that only a disturbance explains, and the log evidence.

    A timing is judged against all the others, so a slowdown that two plans share is learned.
    """
    extra, penalty = np.zeros(len(missed)), 0.0
    precision = np.linalg.inv(covariance)
    for _ in missed:
        variance = 1 / np.diag(precision)
        excess = precision @ missed * variance
        usual = np.log(1 - _WILD_CHANCE) - 0.5 * (
            excess**2 / variance + np.log(2 * np.pi * variance)
        )
        # A run that is too fast is rarer by far: it takes a faulty clock or log.
        chance = np.where(excess > 0, _WILD_CHANCE, _WILD_CHANCE / 100)
        wild = np.log(chance / _WILD_SLOWDOWN) - np.abs(excess) / _WILD_SLOWDOWN
        odds = np.where(extra > 0, -np.inf, wild - usual)
        worst = int(odds.argmax())
        if odds[worst] <= 0:
            break
        extra[worst] = excess[worst] ** 2
        penalty += np.log(chance[worst])
        column = precision[:, worst].copy()
        precision -= np.outer(column, column) / (1 / extra[worst] + column[worst])
    return extra, 0.5 * float(
        np.linalg.slogdet(precision)[1] - missed @ precision @ missed
    ) + penalty
