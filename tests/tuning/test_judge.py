from dataclasses import replace

import pytest

from autotune.core.measurement import Measurement, Step
from autotune.trials.judge import compare, disagreement

LOG_PROBS = (-1.0, -4.0, -9.0, -0.2, -6.5, -12.0)


def trial(*seconds, tokens=100, **log_probs):
    steps = tuple(Step(each, {}, 100, tokens) for each in seconds)
    return Measurement("ok", steps, log_probs=log_probs)


def test_a_steady_gain_is_clear():
    result = compare([trial(1.0, 1.0), trial(1.01, 1.01)], [trial(1.1, 1.1), trial(1.1, 1.1)])
    assert result.clear
    assert result.gain == pytest.approx(0.0945, abs=1e-3)


@pytest.mark.parametrize(
    "candidate",
    [
        [trial(0.8), trial(1.2)],
        [trial(0.8, 1.2), trial(1.2, 0.8)],
        [trial(1.095), trial(1.095)],
    ],
    ids=["trials differ", "steps differ", "under one per cent"],
)
def test_a_gain_within_the_noise_is_not(candidate):
    assert not compare(candidate, [trial(1.1), trial(1.1)]).clear


def test_speed_is_per_token():
    assert compare([trial(2.0, tokens=300)] * 2, [trial(1.0)] * 2).gain == pytest.approx(0)


def test_rounding_passes_in_bf16_but_not_in_fp32():
    baseline = trial(1, trainer=LOG_PROBS)
    rounded = trial(1, trainer=tuple(value + 0.05 for value in LOG_PROBS))
    assert disagreement(rounded, baseline, "bf16") is None
    assert "0.05 from the baseline's" in disagreement(rounded, baseline, "fp32")


@pytest.mark.parametrize("wrong", [LOG_PROBS[::-1], (float("nan"),) * 6, LOG_PROBS[:3], ()])
def test_a_wrong_rollout_is_caught_although_the_trainer_is_right(wrong):
    baseline = trial(1, trainer=LOG_PROBS, rollout=LOG_PROBS)
    candidate = replace(baseline, log_probs={"trainer": LOG_PROBS, "rollout": wrong})
    assert "rollout log-probs" in disagreement(candidate, baseline, "bf16")


def test_without_a_baseline_the_two_engines_must_agree():
    assert disagreement(trial(1, trainer=LOG_PROBS, rollout=LOG_PROBS), None, "bf16") is None
    assert disagreement(trial(1, trainer=LOG_PROBS, rollout=LOG_PROBS[::-1]), None, "bf16")


def test_a_plan_that_generates_far_less_does_other_work():
    assert "generated 40 tokens" in disagreement(trial(1, tokens=40), trial(1), "bf16")
