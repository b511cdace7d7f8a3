"""The arithmetic of GRPO."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

import torch
from torch import Tensor

CLIP = 0.2
KL_WEIGHT = 0.001


@dataclass(frozen=True)
class Sample:
    tokens: Sequence[int]  # the prompt, then the response
    prompt_length: int
    advantage: float = 0.0

    @property
    def response_length(self) -> int:
        return len(self.tokens) - self.prompt_length


def reward(response: Sequence[int]) -> float:
    """A rule that any vocabulary can learn: the share of even tokens."""
    return fmean(token % 2 == 0 for token in response)


def advantages(rewards: Sequence[float], group_size: int) -> list[float]:
    """Each reward against the others for the same prompt."""
    found: list[float] = []
    for start in range(0, len(rewards), group_size):
        group = rewards[start : start + group_size]
        mean, spread = fmean(group), pstdev(group)
        found += [(each - mean) / (spread + 1e-6) for each in group]
    return found


def token_losses(
    log_probs: Tensor, old: Tensor | None, reference: Tensor | None, advantage: Tensor
) -> Tensor:
    """The clipped policy loss, plus an unbiased estimate of the KL divergence."""
    ratio = torch.exp(log_probs - (log_probs.detach() if old is None else old))
    losses = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    if reference is None:
        return losses
    gap = reference - log_probs
    return losses + KL_WEIGHT * (torch.exp(gap) - gap - 1)
