"""Small builders of core values."""

from dataclasses import replace

from autotune.core.job import Job
from autotune.core.model import Experts, ModelShape
from autotune.core.plan import Plan, RolloutPlan, TrainPlan
from autotune.core.topology import Device, Link, Node, Topology
from autotune.core.workload import Workload

TINY = ModelShape(
    layers=4, hidden=128, ffn=256, heads=4, kv_heads=2, head_dim=32, vocab=256, precision="fp32"
)
TINY_MOE = replace(TINY, qk_norm=True, experts=Experts(count=4, topk=2, ffn=64))
QWEN_7B = ModelShape(
    layers=28, hidden=3584, ffn=18944, heads=28, kv_heads=4, head_dim=128, vocab=152064,
    qkv_bias=True,
)  # fmt: skip

NPU = Device(
    "Ascend910B3", "npu", 64, 61, "catalogue", 313, 1600,
    Link(196, 1e-5), Link(25, 2e-5), Link(12, 4e-5), mesh=True,
)  # fmt: skip


def make_workload(prompts=32, samples=8, prompt_tokens=2048, response_tokens=2048, **changes):
    limit = prompt_tokens + response_tokens
    workload = Workload(prompts, samples, prompts, prompt_tokens, response_tokens, limit)
    return replace(workload, **changes)


def make_topology(racks=None, devices_per_node=8, device=NPU, **changes):
    nodes = tuple(
        Node(f"{rack}{index}", devices_per_node, devices_per_node, rack)
        for rack, count in (racks or {"a": 2}).items()
        for index in range(count)
    )
    return Topology(device, devices_per_node, nodes, **changes)


def make_job(model=QWEN_7B, workload=None, devices=16, configured=None, **changes):
    configured = configured or Plan(TrainPlan(dp=devices), RolloutPlan(dp=devices))
    job = Job("builtin", "model", model, workload or make_workload(), devices, configured)
    return replace(job, **changes)
