"""Pins the placement groups that a trainer makes, one for each node, to our nodes in order.

The driver puts `pinning_env` into the job's runtime environment, and the trainer's worker
set-up hook calls `pin_placement_groups`. That runs in every Ray worker, so this module is light.
"""

import inspect
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import wraps
from importlib import import_module
from typing import Any

from autotune.core.errors import PlacementError

NODE_ID = "ray.io/node-id"
PINNED_NODES = "AUTOTUNE_PINNED_NODES"
RESERVE_SECONDS = 120.0


def pinning_env(nodes: Sequence[str]) -> dict[str, str]:
    """Empty unless the nodes are those of a Ray cluster."""
    if nodes and all(re.fullmatch("[0-9a-f]{56}", node) for node in nodes):
        return {PINNED_NODES: ",".join(nodes)}
    return {}


def pinned_nodes() -> list[str]:
    """Node ids in rank order."""
    return [node for node in os.environ.get(PINNED_NODES, "").split(",") if node]


def pin_placement_groups() -> None:
    """Sends the k-th STRICT_PACK group of devices to the k-th pinned node.

    Groups past the last node, such as those of a reward model with devices of its own, are left
    to Ray. Call this before the trainer's modules import `placement_group` by name.
    """
    # The package's attribute of this name is the function, not the module.
    module: Any = import_module("ray.util.placement_group")
    original = module.placement_group
    if not pinned_nodes() or hasattr(original, "pinned"):
        return
    waiting = pinned_nodes()

    @wraps(original)
    def placement_group(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs).arguments
        bundles = call["bundles"]
        of_devices = any(bundle.get("NPU") or bundle.get("GPU") for bundle in bundles)
        if not waiting or not of_devices or call.get("strategy") != "STRICT_PACK":
            return original(*args, **kwargs)
        return _reserve(original, call, waiting.pop(0))

    placement_group.pinned = True  # type: ignore[attr-defined]
    util: Any = import_module("ray.util")
    module.placement_group = util.placement_group = placement_group


def _reserve(make_group: Any, call: dict[str, Any], node_id: str) -> Any:
    """Trainers wait for a group with no deadline, so the wait happens here."""
    import ray

    node = next((node for node in ray.nodes() if node["NodeID"] == node_id), None)
    if not node or not node["Alive"]:
        raise PlacementError(f"node {node_id} has left the Ray cluster; start the job again")
    name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
    needed: Counter[str] = Counter()
    for bundle in call["bundles"]:
        needed.update(bundle)
    for resource, count in needed.items():
        if (total := node["Resources"].get(resource, 0)) < count:
            raise PlacementError(
                f"the trainer asks node {name} for {count:g} {resource}, but it has {total:g}; "
                "ask for fewer, or start the node with more"
            )

    selectors = call.get("bundle_label_selector") or [{}] * len(call["bundles"])
    pinned = [selector | {NODE_ID: node_id} for selector in selectors]
    group = make_group(**call | {"bundle_label_selector": pinned})
    if not group.wait(RESERVE_SECONDS):
        ray.util.remove_placement_group(group)
        asked = " and ".join(f"{count:g} {resource}" for resource, count in needed.items())
        raise PlacementError(
            f"node {name} did not have {asked} free within {RESERVE_SECONDS:g} s; "
            "see what holds them with `ray status`, then start the job again"
        )
    return group
