"""A 2-D map that keeps near rows near.

Principal components alone show little of a VAE's latents, whose active dimensions all have about
the same variance. So they are only the start: neighbours then attract, and random pairs repel.
"""

import numpy as np
import torch

from ..common.rows import Array

_COMPONENTS, _NEIGHBOURS, _RANDOM_PAIRS, _STEPS = 50, 12, 30, 300


def neighbour_map(rows: Array, seed: int) -> Array:
    """Map (N, D) rows to (N, 2) points."""
    rng, count = np.random.default_rng(seed), len(rows)
    values = torch.from_numpy(rows - rows.mean(0)).float()
    if values.shape[1] > 10 * _COMPONENTS:  # a random projection keeps distances, and saves time
        values = values @ torch.from_numpy(rng.normal(size=(values.shape[1], 500))).float()
    values = values @ torch.linalg.eigh(values.T @ values)[1].flip(1)[:, :_COMPONENTS]
    points = torch.zeros(count, 2)
    points[:, : values.shape[1]] = values[:, :2]
    if count <= 2 * _NEIGHBOURS or not points.any():
        return points.numpy()
    # Each point is a complex number, which halves the number of operations.
    places = torch.view_as_complex(points * (3 / points.std()))
    near = torch.cdist(values, values).topk(_NEIGHBOURS + 1, largest=False).indices[:, 1:]
    for step in range(_STEPS):
        pull = places[near] - places[:, None]
        pull /= 1 + _squared(pull)
        push = places[:, None] - places[rng.integers(count, size=(count, _RANDOM_PAIRS))]
        push /= (0.05 + _squared(push)) * (1 + _squared(push))
        force = (pull.sum(1) + push.sum(1)).index_add_(0, near.flatten(), -pull.flatten())
        places = places + force * (0.5 * (1 - step / _STEPS) ** 2)
    return torch.view_as_real(places).numpy()


def _squared(offsets: torch.Tensor) -> torch.Tensor:
    return offsets.real.square() + offsets.imag.square()
