"""Noise as a pure function of (seed, epoch, sample id), in torch operations on any device."""

import math
from collections.abc import Sequence
from enum import IntEnum

import torch

from .draws import Ids, as_int64, id_numbers
from .memory import to_device

_GAMMA = as_int64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, as_int64(0xBF58476D1CE4E5B9)), (27, as_int64(0x94D049BB133111EB)))


class Stream(IntEnum):
    """A counter for each use, after those of the box, shift and flip."""

    DEQUANTISATION = 6
    CORRUPTION = 7
    LATENT = 8


class Noise:
    """The random numbers of one batch. Each method gives float32 (len(ids), *shape)."""

    def __init__(self, ids: Ids, epoch: int, seed: int, device: torch.device) -> None:
        epoch_key = _mix(_mix(torch.tensor(as_int64(seed))) ^ as_int64(epoch))
        self._keys = to_device(_mix(epoch_key ^ id_numbers(ids).cpu().long().view(-1, 1)), device)

    def __len__(self) -> int:
        return len(self._keys)

    def uniform(self, stream: Stream, shape: Sequence[int], bits: int = 24) -> torch.Tensor:
        """Draw multiples of 2**-bits in [0, 1)."""
        count = math.prod(shape)
        steps = torch.arange((count + 1) // 2, device=self._keys.device) * _GAMMA
        halves = _mix(_mix(self._keys + int(stream)) + steps).view(torch.int32)[:, :count]
        return halves.bitwise_and_(2**bits - 1).float().mul_(2.0**-bits).reshape(len(self), *shape)

    def normal(self, stream: Stream, shape: Sequence[int]) -> torch.Tensor:
        """Draw standard normal values, by the Box-Muller transform."""
        count = math.prod(shape)
        first, second = self.uniform(stream, (2, (count + 1) // 2)).unbind(1)
        radius, angle = (1 - first).log_().mul_(-2).sqrt_(), second * math.tau
        values = torch.cat([angle.cos().mul_(radius), angle.sin().mul_(radius)], 1)
        return values[:, :count].reshape(len(self), *shape)


def _mix(state: torch.Tensor) -> torch.Tensor:
    """Take one step of SplitMix64. int64 wraps as uint64 does."""
    state = state + _GAMMA
    for shift, factor in _ROUNDS:
        _fold(state, shift).mul_(factor)
    return _fold(state, 31)


def _fold(state: torch.Tensor, shift: int) -> torch.Tensor:
    # The mask drops the copies of the sign that torch's shift brings in.
    return state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1))
