import json
from dataclasses import dataclass, fields, replace

import pytest

from autotune.cache.fingerprint import differences, facts, fingerprint, hardware_key
from autotune.core.job import Scope
from autotune.core.model import Lora, ModelShape
from autotune.core.topology import Link
from support.jobs import NPU, QWEN_7B, TINY, make_topology, make_workload
from support.studies import make_subject

RACKS = {"a": 2, "b": 2}
BUSY = tuple(replace(node, free_devices=0, host="h") for node in make_topology(RACKS).nodes)


@pytest.mark.parametrize(
    "change",
    [
        {"model_name": "renamed"},
        {"scope": Scope(pins={"train.pp": 1})},
        {"topology": make_topology({"west": 2, "east": 2})},
        {"topology": replace(make_topology(RACKS), nodes=BUSY[::-1])},
        {"topology": make_topology(RACKS, other_nodes=3, host_memory_gib=512)},
        {"topology": make_topology(RACKS, device=replace(NPU, usable_gib=60.2, tflops=1))},
        {"topology": make_topology(RACKS, device=replace(NPU, rack_link=Link(1, 1)))},
        {"topology": make_topology(RACKS, device=replace(NPU, memory_gib=64.0))},
        {"software": {"megatron-core": "0.12.1", "torch": "2.7.1"}},
    ],
)
def test_what_does_not_change_the_fingerprint(change):
    assert fingerprint(make_subject(**change)) == fingerprint(make_subject())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": replace(QWEN_7B, layers=32)}, "model.layers: stored 28, now 32"),
        ({"model": replace(QWEN_7B, precision="fp16")}, "model.precision: stored bf16, now fp16"),
        ({"model": replace(QWEN_7B, lora=Lora(8))}, "model.lora.rank: stored unset, now 8"),
        ({"reward_model": TINY}, "reward_model.layers: stored unset, now 4"),
        ({"devices": 16}, "topology.devices: stored 32, now 16"),
        ({"workload": make_workload(samples=4)}, "workload.samples_per_prompt: stored 8, now 4"),
        ({"workload": make_workload(untuned={"x": 1})}, "workload.untuned.x: stored unset, now 1"),
        ({"trainer": "verl"}, "trainer: stored builtin, now verl"),
        ({"software": {"torch": "2.8"}}, "software.torch: stored 2.7.1, now 2.8"),
        (
            {"topology": make_topology({"a": 1, "b": 3})},
            "topology.rack_sizes: stored [2, 2], now [3, 1]",
        ),
        (
            {"topology": make_topology(RACKS, memory_cap_gib=2.5)},
            "topology.memory_cap_gib: stored unset, now 2.5",
        ),
        (
            {"topology": make_topology(RACKS, device=replace(NPU, memory_gib=32))},
            "topology.memory_gib: stored 64, now 32",
        ),
    ],
)
def test_what_changes_it_is_named(change, words):
    stored, wanted = make_subject(), make_subject(**change)
    assert fingerprint(stored).hash != fingerprint(wanted).hash
    assert words in differences(facts(stored), facts(wanted))


def test_a_later_field_with_a_default_changes_nothing():
    @dataclass(frozen=True)
    class LaterShape(ModelShape):
        window: int = 0

    later = LaterShape(**{field.name: getattr(QWEN_7B, field.name) for field in fields(QWEN_7B)})
    assert fingerprint(make_subject(model=later)) == fingerprint(make_subject())
    assert fingerprint(make_subject(model=replace(later, window=9))) != fingerprint(make_subject())


def test_the_order_of_lora_targets_does_not_matter():
    one, other = (replace(QWEN_7B, lora=Lora(8, names)) for names in (("q", "v"), ("v", "q")))
    assert fingerprint(make_subject(model=one)) == fingerprint(make_subject(model=other))


def test_the_unused_part_of_a_node_does_not_matter():
    small, large = (make_subject(devices=2, topology=make_topology({"": 1}, n)) for n in (2, 8))
    assert fingerprint(small) == fingerprint(large)


def test_the_text_is_readable_and_numbered():
    document = json.loads(fingerprint(make_subject()).text)
    assert (document["schema"], document["model"]["layers"]) == (1, 28)


def test_links_do_not_depend_on_the_job():
    assert hardware_key(make_topology(memory_cap_gib=2)) == hardware_key(make_topology())
    assert hardware_key(make_topology(RACKS)) != hardware_key(make_topology())
