"""The choice of back end. These run with or without vLLM."""

import sys
from dataclasses import replace

import pytest

from autotune.core.model import Experts
from autotune.trials.backend import rollout_backend
from support.jobs import TINY, TINY_MOE

MEGATRON = {"rollout": "megatron-core", "megatron-core": "0.12.1"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(packages):
        for name, version in {"megatron-core": "0.12.1", **packages}.items():
            folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.setattr(sys, "path", [str(tmp_path)])

    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    return install


@pytest.mark.parametrize(
    ("packages", "runs_on"),
    [
        ({}, None),
        ({"vllm": "0.30.0"}, "cuda"),
        ({"vllm": "0.30.0+cpu"}, "cpu"),
        ({"vllm": "0.11.0+empty"}, None),
        ({"vllm": "0.11.0+empty", "vllm-ascend": "0.11.0"}, "npu"),
        ({"vllm-ascend": "0.11.0"}, None),
    ],
)
def test_vllm_is_chosen_only_where_its_build_runs(install, packages, runs_on):
    install(packages)
    for device in ("cpu", "cuda", "npu"):
        expected = {"rollout": "vllm", **packages} if device == runs_on else MEGATRON
        assert rollout_backend(device).software() == expected


def test_vllms_own_switch_to_cpu_is_obeyed(install, monkeypatch):
    install({"vllm": "0.30.0"})
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    assert rollout_backend("cpu").name == "vllm"
    assert rollout_backend("cuda").name == "megatron-core"


@pytest.mark.parametrize(
    "model",
    [
        replace(TINY, head_dim=16),
        replace(TINY, gated_mlp=False),
        replace(TINY, qkv_bias=True, head_dim=64),
        replace(TINY, experts=Experts(4, 1, 64)),
        replace(TINY_MOE, experts=Experts(4, 2, 64, shared_ffn=64)),
    ],
)
def test_a_shape_that_vllm_cannot_build_falls_back(install, model):
    install({"vllm": "0.30.0+cpu"})
    assert rollout_backend("cpu", TINY_MOE).name == "vllm"
    assert rollout_backend("cpu", model).software() == MEGATRON
