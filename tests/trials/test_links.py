from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.core.settings import Settings
from autotune.core.topology import Link, LinkReport
from autotune.launchers.discovery import open_launcher
from autotune.trials.links import _latency_seconds, measure_links, plan_rounds, summarise

RATES = {"node": 100, "rack": 20, "cross_rack": 2}


def simulate(racks, slow_network=None, slow_inside=None):
    rounds = plan_rounds(racks, 2, 2 * len(racks))
    by_rank = [[None] * len(rounds) for _ in range(2 * len(racks))]
    for number, each in enumerate(rounds):
        slow = slow_inside if each.tier == "node" else slow_network
        for group in each.groups:
            rate = RATES[each.tier] / (20 if slow in {rank // 2 for rank in group} else 1)
            for rank in group:
                by_rank[rank][number] = Link(rate, 1e-5)
    return summarise(rounds, by_rank, 2)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=9), st.integers(1, 4), st.data())
def test_groups_of_a_round_are_apart_and_of_its_tier(racks, per_node, data):
    devices = len(racks) * per_node - data.draw(st.integers(0, per_node - 1))
    rounds = plan_rounds(racks, per_node, devices)
    for each in rounds:
        ranks = [rank for group in each.groups for rank in group]
        assert len(set(ranks)) == len(ranks) and max(ranks) < devices
        for group in each.groups:
            nodes = {rank // per_node for rank in group}
            spread = (len(nodes), len({racks[node] for node in nodes}))
            assert spread == {"node": (1, 1), "rack": (2, 1), "cross_rack": (2, 2)}[each.tier]
    present = {
        "node": min(per_node, devices) > 1,
        "rack": len(set(racks)) < len(racks),
        "cross_rack": len(set(racks)) > 1,
    }
    assert {each.tier for each in rounds} == {tier for tier in present if present[tier]}
    assert len(rounds) <= 7


@pytest.mark.parametrize("racks", ["aabb", "aaabbb", "aaaaaaaa", "aaa", "abcd"])
def test_only_the_slow_node_is_named(racks):
    assert simulate(racks)[1] == []
    for node in range(len(racks)):
        assert simulate(racks, slow_network=node)[1] == [node]
        assert simulate(racks, slow_inside=node)[1] == [node]


@pytest.mark.parametrize("racks", ["aabb", "aaabbb"])
def test_one_slow_node_does_not_set_a_tiers_rate(racks):
    links, _ = simulate(racks, slow_network=0)
    assert {tier: link.gb_per_second for tier, link in links.items()} == RATES


def test_real_ranks_of_one_machine():
    launcher = open_launcher(Settings(device="cpu"), 2)
    with launcher.claim(2, "test"):
        report = measure_links(launcher, 2)
        assert measure_links(launcher, 1) == LinkReport()
    assert list(report.links) == ["node"] and not report.slow_nodes
    assert 1e-4 < report.links["node"].gb_per_second < 1e3
    assert 0 < report.links["node"].latency_seconds < 1
    assert launcher.topology.with_links(report.links).device.node_link == report.links["node"]


def test_latency_is_that_of_a_collectives_hop(monkeypatch):
    clock = []
    monkeypatch.setattr("torch.distributed.all_reduce", lambda data, group: clock.append(6e-4))
    monkeypatch.setattr("torch.distributed.get_world_size", lambda group: 8)
    monkeypatch.setattr("autotune.trials.links.perf_counter", lambda: sum(clock))
    device = SimpleNamespace(torch_device="cpu", synchronize=lambda: None)
    assert _latency_seconds(device, group=None) == pytest.approx(1e-4)
