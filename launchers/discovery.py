"""Finds where a job's ranks can run: on the user's Ray cluster, or else on this machine."""

from autotune.core.launcher import Launcher
from autotune.core.settings import Settings
from autotune.launchers.local.launcher import LocalLauncher
from autotune.launchers.local.machine import local_topology
from autotune.launchers.ray.address import find_address


def open_launcher(settings: Settings, devices: int) -> Launcher:
    """Never starts Ray, and never imports it into this process."""
    if address := find_address():
        from autotune.launchers.ray.launcher import RayLauncher
        from autotune.launchers.ray.survey import survey

        nodes = survey(address, settings)
        # CPU ranks stand behind declared devices. Where there are none, they run here.
        declared = any(node.alive and node.resource for node in nodes)
        if declared or settings.device != "cpu" or settings.nodes:
            return RayLauncher(address, settings, nodes)
    return LocalLauncher(local_topology(settings, devices))
