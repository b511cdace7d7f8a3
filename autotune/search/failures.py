"""Which kinds of plan fail for reasons that no model foresees, such as a faulty kernel.

A kind is one or two bounds on settings: "PP at least 16", or "ring attention with a token
budget". A failure is laid on chance or on the kinds that its plan is of, most of all on those
that also cover other failures and no success.
"""

import numpy as np

from autotune.planner.time_constants import Array

_PRIOR = {"chance": 0.35, "one bound": 0.4, "two bounds": 0.25}
_FAILS_IF_OF_KIND, _FAILS_OTHERWISE = 0.9, 0.1


def chance_to_run(
    points: Array, tried: Array, failed: Array, bounds: tuple[Array, Array]
) -> Array:
    """`failed` is, for each tried point, the chance that it failed for such a reason.

    `bounds` holds the least and the greatest value of each column among all candidates.
    """
    chance = np.ones(len(points))
    gain = np.log(_FAILS_IF_OF_KIND / _FAILS_OTHERWISE) * np.where(failed > 0, failed, -1)
    for index in np.flatnonzero(failed):
        point = tried[index]
        above, below = np.flatnonzero(point > bounds[0]), np.flatnonzero(point < bounds[1])
        # A plain setting, such as no CP, is less often at fault than an unusual one.
        prior = np.concatenate([np.ones(len(above)), np.full(len(below), 0.3)])
        if not len(prior):
            continue
        prior /= prior.sum()

        def within(rows: Array, point: Array = point, sides: tuple = (above, below)) -> Array:
            high, low = sides
            return np.hstack([rows[:, high] >= point[high], rows[:, low] <= point[low]]) * 1.0

        others = np.arange(len(tried)) != index
        covers = within(tried[others])
        # The diagonal holds single bounds, and the rest pairs of them.
        kinds = (
            np.diag(prior) * _PRIOR["one bound"] + np.outer(prior, prior) * _PRIOR["two bounds"]
        )
        kinds = kinds * np.exp(np.minimum((covers.T * gain[others]) @ covers, 30))
        kinds /= kinds.sum() + _PRIOR["chance"]
        inside = within(points)
        chance *= 1 - failed[index] * _FAILS_IF_OF_KIND * ((inside @ kinds) * inside).sum(axis=1)
    return chance
