"""Joining and leaving torch's default process group."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from autotune.core.launcher import Rank

_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}


@contextmanager
def process_group(rank: Rank, timeout_seconds: float) -> Iterator[None]:
    """The rank's device must be set. After an error the worker is of no further use."""
    timeout = timedelta(seconds=timeout_seconds)
    store = dist.TCPStore(
        rank.master_address, rank.master_port, rank.world, rank.index == 0, timeout
    )
    dist.init_process_group(
        _BACKENDS[rank.device],
        store=store,
        rank=rank.index,
        world_size=rank.world,
        timeout=timeout,
    )
    yield
    # Not after an error: it would wait for the peers, and make them fail first.
    dist.barrier()
    dist.destroy_process_group()
