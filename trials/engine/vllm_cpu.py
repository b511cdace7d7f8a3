"""Makes vLLM's CPU platform share a machine with other ranks, as it shares a GPU's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from vllm.platforms import current_platform
from vllm.v1.worker.cpu_worker import CPUWorker


class SharingWorker(CPUWorker):  # type: ignore[misc]
    def determine_available_memory(self) -> int:
        """What the weights leave of the plan's share, but no more than the step can fill."""
        limits = self.vllm_config.additional_config
        weights = sum(weight.nbytes for weight in self.model_runner.model.parameters())
        layers = self.get_kv_cache_spec().values()
        block_bytes = sum(layer.page_size_bytes for layer in layers)
        # Each running sequence may leave its last block part empty, and vLLM keeps one aside.
        blocks = limits["replica_tokens"] // self.cache_config.block_size
        blocks += self.scheduler_config.max_num_seqs + 2
        return int(min(limits["budget_bytes"] - weights, blocks * block_bytes))

    def _get_autobind_cpu_ids(self, _selector: Any) -> str:
        """vLLM 0.11 would bind each rank to a NUMA node of its own, and fail without enough."""
        return "all"


@contextmanager
def keeping_external_launcher() -> Iterator[None]:
    """vLLM 0.11 would start worker processes of its own on CPU, whatever it was asked."""
    platform = type(current_platform)
    adjust = platform.check_and_update_config

    def adjust_all_but_executor(config: Any) -> None:
        adjust(config)
        config.parallel_config.distributed_executor_backend = "external_launcher"

    with patch.object(platform, "check_and_update_config", staticmethod(adjust_all_but_executor)):
        yield
