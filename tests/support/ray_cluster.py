"""A real Ray cluster of several nodes on loopback, with declared devices and racks.

This file is also the script of the process that owns the nodes, so it imports only Ray.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# A head node asks cloud metadata addresses who it is, unless HOME holds a bootstrap file.
STAY_ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    # For releases that use tokens. One serves every cluster, as a driver reads it only once.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
LIGHT_NODES = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_worker_niceness": "0",
    "OMP_NUM_THREADS": "1",
}


def quiet_environment(folder):
    """Variables under which a Ray head stays off the network, with its home in this folder."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(folder), "RAY_TMPDIR": str(folder), **STAY_ON_LOOPBACK, **LIGHT_NODES}


class RayCluster:
    """A head without devices, then a node at 127.0.0.N for each entry of `racks` ("" is none).

    `env` holds what a driver needs. `node_env` is added to the environment of Ray's processes.
    With `forward_logs`, what workers print reaches their driver.
    """

    def __init__(
        self,
        racks=(),
        devices=1,
        cpus=8,
        resource="NPU",
        python=sys.executable,
        node_env=None,
        forward_logs=False,
    ):
        self._racks = racks
        self._defaults = {"devices": devices, "cpus": cpus, "resource": resource}
        self._python = python
        self._forward_logs = forward_logs
        self._node_env = node_env or {}
        self.node_ids = []
        self.addresses = {}

    def __enter__(self):
        self._folder = tempfile.mkdtemp(prefix="r", dir="/tmp")  # Ray's socket paths must be short
        self._log = Path(self._folder, "owner.log")
        with self._log.open("w") as log:
            self._owner = subprocess.Popen(
                [self._python, "-c", Path(__file__).read_text()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self._folder,
                env=os.environ | quiet_environment(self._folder) | self._node_env,
                start_new_session=True,
            )
        try:
            head = self._start(
                num_cpus=self._defaults["cpus"], num_gpus=0, include_log_monitor=self._forward_logs
            )
            self.address, self.head_id = head["address"], head["id"]
            self.env = {"RAY_ADDRESS": self.address, **STAY_ON_LOOPBACK}
            for rack in self._racks:
                self.add_node(rack)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._owner.stdin.close()
        self._owner.wait(120)
        self._owner.stdout.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def add_node(self, rack="", *, labels=None, resources=None, **changes):
        """Returns the node's id. `changes` may be devices, cpus or resource."""
        node = self._defaults | changes
        resources = {node["resource"]: node["devices"], **(resources or {})}
        if rack:
            resources[f"RACK_{rack}"] = 1
        address = f"127.0.0.{len(self.addresses) + 2}"
        node_id = self._start(
            num_cpus=node["cpus"],
            num_gpus=resources.pop("GPU", 0),
            resources=resources,
            labels=labels,
            node_ip_address=address,
        )["id"]
        self.node_ids.append(node_id)
        self.addresses[node_id] = address
        return node_id

    def kill(self, node_id):
        """As a crash would: Ray is not told, and notices only later."""
        self._ask({"kill": node_id})
        self.node_ids.remove(node_id)

    def _start(self, **options):
        return self._ask({"start": options})

    def _ask(self, request):
        print(json.dumps(request), file=self._owner.stdin, flush=True)
        if reply := self._owner.stdout.readline():
            return json.loads(reply)
        raise RuntimeError(f"the test cluster failed:\n{self._log.read_text()[-4000:]}")


def own_nodes():
    """Serves requests until its input ends, as it does when the tests die, then ends the nodes."""
    from ray.cluster_utils import Cluster

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cluster = Cluster(shutdown_at_exit=False)
    nodes = {}
    try:
        for line in sys.stdin:
            request = json.loads(line)
            if "kill" in request:
                nodes.pop(request["kill"]).kill_raylet(check_alive=False)
                reply = {}
            else:
                options = {"object_store_memory": 80 * 2**20, "include_log_monitor": False}
                if not nodes:
                    options |= {"include_dashboard": False, "no_monitor": True}
                node = cluster.add_node(**options | request["start"])
                nodes[node.node_id] = node
                reply = {"id": node.node_id, "address": cluster.address}
            print(json.dumps(reply), file=replies, flush=True)
    finally:
        for node in reversed(nodes.values()):
            node.kill_all_processes(check_alive=False, allow_graceful=False)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    own_nodes()
