"""Which back end generates in the built-in engine. Reads package metadata, so it is quick."""

import os
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from autotune.core.topology import DeviceKind


@dataclass(frozen=True)
class Backend:
    name: Literal["vllm", "megatron-core"]
    versions: dict[str, str]  # by package; one that is not installed is left out
    device: DeviceKind

    @property
    def sleeps(self) -> bool:
        """Whether it frees its memory while training runs. vLLM cannot on CPU."""
        return not (self.name == "vllm" and self.device == "cpu")

    @property
    def decode_cp(self) -> bool:
        """Only vLLM's attention kernels for accelerators split a sequence's KV cache."""
        return self.name == "vllm" and self.device != "cpu"

    @property
    def keeps_workers(self) -> bool:
        """Whether a process can run a second trial. vLLM's sleep allocator serves one engine."""
        return not (self.name == "vllm" and self.sleeps)

    def software(self) -> dict[str, str]:
        """What the fingerprint records."""
        return {"rollout": self.name, **self.versions}


def rollout_backend(device: DeviceKind) -> Backend:
    """vLLM if the installed build runs on this kind of device, else megatron-core."""
    versions = _versions("vllm", "vllm-ascend") if device == "npu" else _versions("vllm")
    if "vllm" in versions and _runs_on(device, versions):
        return Backend("vllm", versions, device)
    return Backend("megatron-core", _versions("megatron-core"), device)


def _runs_on(device: DeviceKind, versions: dict[str, str]) -> bool:
    if device == "npu":
        return "vllm-ascend" in versions
    # These are the two signs by which vLLM itself chooses its CPU platform.
    for_cpu = "cpu" in versions["vllm"] or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    if device == "cpu":
        return for_cpu
    return not for_cpu and "empty" not in versions["vllm"]  # an empty build has no kernels


def _versions(*packages: str) -> dict[str, str]:
    return {
        package: found.version
        for package in packages
        if (found := next(iter(metadata.distributions(name=package)), None))
    }
