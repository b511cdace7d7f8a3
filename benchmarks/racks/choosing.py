"""The time to choose and bind layouts on 1,024 nodes in 64 racks, with nothing cached."""

from collections import Counter
from time import perf_counter
from typing import Any

from autotune.cli.output import print_table
from autotune.core.plan import TrainPlan
from autotune.core.text import describe_train
from autotune.core.topology import Node, Topology
from autotune.planner.catalogue import describe_device
from autotune.planner.racks import bind, layouts

PLANS = (
    TrainPlan(tp=8, pp=8, dp=128),
    TrainPlan(tp=4, pp=16, cp=4, ep=64, dp=32, ep_spans_tp=True),
    TrainPlan(tp=8, pp=4, cp=2, dp=100),
    TrainPlan(tp=2, pp=8, ep=32, dp=64, etp=2),
    TrainPlan(tp=8, dp=12),
)


def measure() -> list[dict[str, Any]]:
    nodes = tuple(Node(f"node{index}", 8, 8, f"rack{index % 64}") for index in range(1024))
    topology = Topology(describe_device("npu", "A2"), 8, nodes)
    rows = []
    for train in PLANS:
        began = perf_counter()
        bound = [
            bind(topology, layout.shape(), train.devices)
            for layout in layouts(topology, train.devices, train)
        ]
        seconds = perf_counter() - began
        assert all(bound)
        rows.append(
            {
                "plan": describe_train(train),
                "nodes": topology.nodes_for(train.devices),
                "racks": len(Counter(bound[0].racks)),
                "layouts": len(bound),
                "seconds": seconds,
            }
        )
    return rows


def show(rows: list[dict[str, Any]]) -> None:
    print("Choosing and binding layouts on 1,024 nodes in 64 racks")
    print_table(
        ["plan", ">nodes", ">racks", ">layouts", ">seconds"],
        [
            [r["plan"], str(r["nodes"]), str(r["racks"]), str(r["layouts"]), f"{r['seconds']:.4f}"]
            for r in rows
        ],
    )
