"""Four Ray nodes, each in a network namespace, on two bridges that a throttled link joins."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# When the first process of these namespaces ends, the kernel ends the rest and drops the network.
ISOLATE = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--mount-proc",
    "--fork",
    "--kill-child",
]

RACKS = "aabb"
SUBNET = "10.77.0"


@contextmanager
def two_racks(mbit: int) -> Iterator[None]:
    """Only for the first process under ISOLATE. Sets RAY_ADDRESS."""
    if os.getpid() != 1:
        sys.exit("this changes the network, so it runs only in namespaces of its own")
    _wire(mbit)
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file, a head node asks cloud metadata addresses who it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",
            "OMP_NUM_THREADS": "1",
        }
        for name in ("RAY_ADDRESS", "GLOO_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            os.environ.pop(name, None)
        head = f"{SUBNET}.1:6379"
        _start_ray([], f"{SUBNET}.1", "--head", "--port=6379", "--include-dashboard=false")
        for index, rack in enumerate(RACKS):
            _start_ray(
                ["nsenter", f"--net=/run/netns/node{index}"],
                f"{SUBNET}.{10 + index}",
                f"--address={head}",
                f"--resources={json.dumps({'NPU': 1, f'RACK_{rack}': 1})}",
            )
        os.environ["RAY_ADDRESS"] = head
        yield


def _wire(mbit: int) -> None:
    commands = [
        "mount -t tmpfs none /run",  # for our namespaces' names
        "ip link set lo up",
        "ip link add name trunk-a type veth peer name trunk-b",
    ]
    for rack in "ab":
        commands += [
            f"ip link add name rack-{rack} up type bridge",
            f"ip link set dev trunk-{rack} master rack-{rack} up",
            f"tc qdisc add dev trunk-{rack} root tbf rate {mbit}mbit burst 64kb latency 200ms",
        ]
    commands.append(f"ip address add {SUBNET}.1/24 dev rack-a")
    for index, rack in enumerate(RACKS):
        inside = f"nsenter --net=/run/netns/node{index} ip"
        commands += [
            f"ip netns add node{index}",
            f"ip link add name port{index} type veth peer name eth0 netns node{index}",
            f"ip link set dev port{index} master rack-{rack} up",
            f"{inside} address add {SUBNET}.{10 + index}/24 dev eth0",
            f"{inside} link set eth0 up",
            f"{inside} link set lo up",
        ]
    for command in commands:
        subprocess.run(command.split(), check=True)


def _start_ray(prefix: list[str], address: str, *options: str) -> None:
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={address}"]
    small = ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"]
    log = Path(os.environ["HOME"], f"{address}.log")
    with log.open("w") as output:
        done = subprocess.run([*prefix, *ray, *small, *options], stdout=output, stderr=output)
    if done.returncode:
        sys.exit(f"Ray did not start at {address}:\n{log.read_text()}")
