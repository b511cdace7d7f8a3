"""The back end alone, on the real vLLM."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from autotune.core.launcher import RankError
from autotune.core.plan import RolloutPlan
from support import vllm_ranks
from support.jobs import TINY, TINY_MOE
from support.vllm_ranks import needs_recent_vllm, needs_vllm

pytestmark = needs_vllm

PLAN = RolloutPlan(dp=2, max_num_seqs=8, max_num_batched_tokens=64)
TP2 = replace(PLAN, tp=2, dp=1)
SHARED_EXPERTS = replace(PLAN, ep=2, engine_dp=2, expert_parallel=True)
QWEN2 = replace(TINY, qkv_bias=True, tied_embeddings=True, kv_heads=1, rope_theta=1e6)


@pytest.mark.parametrize(
    ("model", "plan"),
    [
        pytest.param(TINY, PLAN, id="llama"),
        pytest.param(QWEN2, TP2, id="qwen2 with a repeated KV head"),
        pytest.param(replace(TINY, qk_norm=True, head_dim=64), TP2, id="qwen3"),
        pytest.param(replace(TINY_MOE, qk_norm=False), PLAN, id="mixtral"),
        pytest.param(TINY_MOE, TP2, id="sliced experts"),
        pytest.param(
            TINY_MOE, replace(TP2, expert_parallel=True), id="ep over tp", marks=needs_recent_vllm
        ),
        pytest.param(TINY_MOE, SHARED_EXPERTS, id="ep over groups", marks=needs_recent_vllm),
    ],
)
def test_log_probs_follow_each_weight_update(run_ranks, model, plan):
    for errors in run_ranks(partial(vllm_ranks.log_prob_errors, model, plan), 2):
        assert max(errors) < 1e-3


def test_a_prompt_cached_under_old_weights_is_not_reused(run_ranks):
    for rounds in run_ranks(partial(vllm_ranks.continuations, TINY, PLAN), 2):
        for found, expected in rounds:
            assert found == expected


@needs_recent_vllm
def test_a_group_that_finishes_early_keeps_serving_its_experts(run_ranks):
    task = partial(vllm_ranks.uneven_work, TINY_MOE, SHARED_EXPERTS)
    assert run_ranks(task, 2) == [[], [9]]


def test_closing_frees_the_weights_and_the_cache(run_ranks):
    before = run_ranks(vllm_ranks.live_tensor_bytes, 2)
    run_ranks(partial(vllm_ranks.samples, TINY, TP2, [3]), 2)
    after = run_ranks(vllm_ranks.live_tensor_bytes, 2)
    assert max(after) - max(before) < 2**16  # the weights alone take over 2**20


def test_replicas_draw_different_samples_of_the_exact_lengths(run_ranks):
    lengths = [1, 12, 12, 150]
    ranks = run_ranks(partial(vllm_ranks.samples, TINY, replace(TP2, dp=2), lengths), 4)

    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]  # the ranks of a TP group agree
    rounds = [*ranks[0], *ranks[2]]
    assert all([len(sample) for sample in samples] == lengths for samples in rounds)
    of_twelve = [tuple(sample) for samples in rounds for sample in samples[1:3]]
    assert len(set(of_twelve)) == len(of_twelve)


@needs_recent_vllm  # the torch that 0.11 needs writes a temporary module on import
def test_nothing_is_left_on_disk(launcher, run_ranks, tmp_path, monkeypatch):
    launcher.release()  # new workers take the new environment
    monkeypatch.setenv("HOME", str(tmp_path))
    before = _files(tempfile.gettempdir())
    run_ranks(partial(vllm_ranks.samples, TINY, TP2, [3]), 2)
    launcher.release()

    assert _files(tmp_path) == set()
    assert _files(tempfile.gettempdir()) <= before


@pytest.mark.parametrize(
    ("capacity_bytes", "words"), [(2**20, "No available memory"), (6_200_000, "one request")]
)
def test_both_of_vllms_kv_shortages_are_recognised(run_ranks, capacity_bytes, words):
    with pytest.raises(RankError, match=f"KvCacheTooSmall: .*{words}"):
        run_ranks(partial(vllm_ranks.start, TINY, replace(PLAN, dp=1), capacity_bytes), 1)


def _files(folder):
    return {path for path in Path(folder).rglob("*") if not path.is_dir()}
