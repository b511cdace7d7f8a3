import pytest

from autotune.planner import catalogue


@pytest.mark.parametrize(
    ("name", "kind", "memory_gib", "per_node"),
    [
        ("A2", "npu", 64, 8),
        ("ascend910b3", "npu", 64, 8),
        ("910B4", "npu", 32, 8),
        ("Ascend910B4-1", "npu", 64, 8),
        ("A3", "npu", 64, 16),
        ("Ascend910_9382", "npu", 64, 16),
        ("A100", "cuda", 80, 8),
        ("NVIDIA A100-SXM4-40GB", "cuda", 40, 8),
        ("NVIDIA H100 80GB HBM3", "cuda", 80, 8),
        ("H800", "cuda", 80, 8),
        ("H200", "cuda", 141, 8),
        ("NVIDIA H20", "cuda", 96, 8),
        ("b200", "cuda", 180, 8),
    ],
)
def test_names(name, kind, memory_gib, per_node):
    device = catalogue.find_device(name)
    assert (device.kind, device.memory_gib) == (kind, memory_gib)
    assert catalogue.usual_devices_per_node(device) == per_node


@pytest.mark.parametrize("name", ["Ascend910B", "H2000", "", "NVIDIA"])
def test_near_names_are_not_known(name):
    assert catalogue.find_device(name) is None


def test_every_entry_is_found_and_sane():
    for device in catalogue.DEVICES:
        assert catalogue.find_device(device.name) is device
        assert 0 < device.usable_gib < device.memory_gib
        rates = [device.link(tier).gb_per_second for tier in ("node", "rack", "cross_rack")]
        assert rates == sorted(rates, reverse=True)


def test_memory_picks_the_variant():
    assert catalogue.describe_device("cuda", "A100", 40).name == "NVIDIA A100-SXM4-40GB"


def test_an_unknown_device_has_little_memory_unless_told():
    assert catalogue.describe_device("cuda", "X1").memory_gib == 16
    assert 44 < catalogue.describe_device("cuda", "X1", 48).usable_gib < 48


@pytest.mark.parametrize(
    ("name", "reported", "nominal"),
    [("H100", 79.1, 80), ("H100", 79.6, 80), ("910B3", 60.96, 64), ("910B4", 64, 64)],
)
def test_nominal_memory_does_not_follow_the_driver(name, reported, nominal):
    assert catalogue.nominal_gib(name, reported) == nominal
