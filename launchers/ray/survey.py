"""Reading the nodes of a Ray cluster, in a process of its own that a deadline can end."""

from functools import partial
from importlib.util import find_spec

from autotune.core.errors import SetupError
from autotune.core.launcher import RankError
from autotune.core.settings import Settings
from autotune.launchers.ray.address import check_head
from autotune.launchers.ray.nodes import RayNode
from autotune.launchers.running import run_apart

SURVEY_SECONDS = 60.0


def survey(address: str, settings: Settings | None = None) -> list[RayNode]:
    """Leaves Ray out of this process. With settings, usable nodes are asked for their devices."""
    check_head(address)
    if not find_spec("ray"):
        raise SetupError(
            f"there is a Ray cluster at {address}, but Ray is not installed here; install the "
            "cluster's version of it, or set RAY_ADDRESS=local to use this machine alone"
        )
    try:
        return run_apart(partial(_read, address, settings), SURVEY_SECONDS)
    except RankError as error:
        if error.status == "broken_setup":
            raise SetupError(error.reason) from error
        reason = f"no answer in {SURVEY_SECONDS:g} s" if error.status == "hang" else error.reason
        raise SetupError(
            f"cannot read the Ray cluster at {address}: {reason.rstrip('.')}. Run autotune on one "
            "of its nodes, with the same Ray and Python versions, and see `ray status`"
        ) from error


def _read(address: str, settings: Settings | None) -> list[RayNode]:
    from autotune.launchers.ray import cluster

    with cluster.connected(address):
        nodes = cluster.read_nodes()
        return cluster.ask_nodes(nodes, settings) if settings else nodes
