"""A plan changes how a step is split, and never what it computes."""

from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest

from autotune.core.model import Experts
from autotune.core.plan import TrainPlan
from autotune.core.text import describe_train
from support import engine
from support.engine import WORK, plan_of
from support.jobs import TINY, TINY_MOE

MODELS = {
    "qwen2": replace(TINY, qkv_bias=True),
    "tied": replace(TINY, tied_embeddings=True, qk_norm=True, vocab=251),
    "moe": replace(TINY_MOE, layers=2),
    "shared": replace(TINY, layers=2, experts=Experts(4, 1, 64, shared_ffn=32, dense_layers=1)),
}

CASES = [
    ("qwen2", TrainPlan(micro_batch=3, forward_micro_batch=8, recompute="full", zero_stage=0)),
    ("qwen2", TrainPlan(tp=2, recompute="selective")),
    ("qwen2", TrainPlan(tp=2, sp=True, micro_batch=2)),
    ("qwen2", TrainPlan(pp=2)),
    ("qwen2", TrainPlan(cp=2, micro_batch=2)),
    ("qwen2", TrainPlan(cp=2, cp_algorithm="ring")),
    ("qwen2", TrainPlan(dp=2)),
    ("qwen2", TrainPlan(dp=3, forward_micro_batch=2)),
    ("qwen2", TrainPlan(tp=2, pp=2)),
    ("qwen2", TrainPlan(tp=2, cp=2, sp=True, micro_batch=4)),
    ("tied", TrainPlan(tp=2, sp=True, recompute="full", recompute_layers=1)),
    ("tied", TrainPlan(pp=2, stage_layers=(3, 1), micro_batch=2)),
    ("tied", TrainPlan(pp=2, vpp=2)),
    ("moe", TrainPlan(dp=2, ep=2)),
    ("moe", TrainPlan(tp=2, sp=True)),
    ("moe", TrainPlan(tp=2, sp=True, ep_spans_tp=True, zero_stage=0)),
    ("moe", TrainPlan(tp=2, sp=True, dp=2, ep=2, etp=2, micro_batch=2)),
    ("shared", TrainPlan(tp=2, sp=True, pp=2, ep_spans_tp=True)),
]


@pytest.fixture(scope="module")
def learn(ranks):
    found = {}

    def losses_and_norms(model, train):
        if (model, train) not in found:
            found[model, train] = ranks.inside(engine.learn_twice, model, plan_of(train))
        updates = list(zip(*found[model, train], strict=True))
        return [sum(loss for loss, _ in each) for each in updates], [
            each[0][1] for each in updates
        ]

    return losses_and_norms


@pytest.mark.parametrize(
    ("model", "train"), CASES, ids=[f"{name} {describe_train(plan)}" for name, plan in CASES]
)
def test_loss_and_gradient_norm_equal_one_ranks(learn, model, train):
    expected_losses, expected_norms = learn(MODELS[model], TrainPlan())
    losses, norms = learn(MODELS[model], train)
    assert expected_norms[0] != pytest.approx(expected_norms[2], abs=1e-3)  # it did learn
    assert losses == pytest.approx(expected_losses, abs=1e-4)
    assert norms == pytest.approx(expected_norms, abs=1e-4)


def test_bf16_is_close_to_fp32(learn):
    expected_losses, expected_norms = learn(MODELS["qwen2"], TrainPlan())
    losses, norms = learn(replace(MODELS["qwen2"], precision="bf16"), TrainPlan(tp=2, sp=True))
    assert losses == pytest.approx(expected_losses, rel=0.1)
    assert norms[0] == pytest.approx(expected_norms[0], rel=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_offloading_changes_no_result(ranks, precision):
    model, train = replace(TINY, layers=1, precision=precision), TrainPlan(dp=2)
    offloading = replace(train, offload_params=True, offload_grads=True, offload_optimizer=True)
    look = partial(engine.steps, count=3)
    staying, leaving = (ranks.inside(look, model, plan_of(each)) for each in (train, offloading))
    for (reward, norms), (expected_reward, expected_norms) in zip(
        leaving[0], staying[0], strict=True
    ):
        assert reward == expected_reward
        assert norms == pytest.approx(expected_norms, rel=1e-3)


def test_each_epoch_updates_on_each_mini_batch(ranks):
    work = replace(WORK, epochs=3, old_log_probs=False, reference=False)
    look = partial(engine.steps, count=1)
    [[(_, norms)]] = ranks.inside(look, replace(TINY, layers=1), plan_of(TrainPlan()), work)
    assert len(norms) == 3 * 2


def test_reward_rises(ranks):
    work = replace(
        WORK, response_lengths=(6,) * 32, group_size=8, mini_batch_samples=32, learning_rate=3e-3
    )
    plan = plan_of(TrainPlan(dp=2, micro_batch=16, forward_micro_batch=16), tp=2)
    model = replace(TINY, layers=1, vocab=16)
    found = ranks.inside(partial(engine.steps, count=20), model, plan, work)
    rewards = [reward for reward, _ in found[0]]
    assert fmean(rewards[:2]) < 0.65
    assert fmean(rewards[-2:]) > 0.85
