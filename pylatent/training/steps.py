"""The beta-VAE's loss, and an epoch of steps on it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from ..common.rows import Int64s
from ..datasets.loader.loader import Loader
from ..kernels import Preprocess
from ..kernels.noise import Noise, Stream
from ..models import VAE

_WARM_UP_STEPS = 100
_MAX_GRADIENT_NORM = 500.0
# The saved weights are a running mean over about the last 1/20 of the steps. That does the work of
# a falling learning rate, but needs no end in sight, so a finished run can be trained further.
_AVERAGING = 20


class Settings(NamedTuple):
    """All that decides the weights, besides the model's shape, the data and the epoch count."""

    batch_size: int
    lr: float
    beta: float
    cutout: int
    validation: float
    seed: int


@contextmanager
def _repeatable() -> Iterator[None]:
    """Stop cuDNN from summing in another order each time."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


class Trainer(torch.nn.Module):
    """A VAE in training: `model` takes the steps, and `average` is the result."""

    def __init__(self, model: VAE, settings: Settings, max_value: float) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)
        self.average = copy.deepcopy(model).requires_grad_(False)
        self.optimizer = torch.optim.Adam(model.parameters(), settings.lr, fused=True)
        self.settings = settings
        layout = torch.channels_last
        self._scale = Preprocess(max_value=max_value, memory_format=layout)
        self._cut_out = Preprocess(
            cutout=settings.cutout, max_value=max_value, seed=settings.seed, memory_format=layout
        )

    @torch.enable_grad()
    @_repeatable()
    def run_epoch(self, loader: Loader, epoch: int, advance: Callable[[int], None]) -> list[float]:
        """Train one epoch, counted from 0. Return the mean loss, reconstruction term and KL."""
        sums = torch.zeros(3, dtype=torch.float64, device=self.model.device)
        weights: list[torch.Tensor] = list(self.model.parameters())
        averages: list[torch.Tensor] = list(self.average.parameters())
        for step, (rows, images) in enumerate(loader.raw_batches(epoch), epoch * len(loader) + 1):
            target = self._scale(images)
            x = self._cut_out(images, rows, epoch) if self.settings.cutout else target
            terms = self._terms(self.model, x, target, rows, epoch)
            self.optimizer.zero_grad()
            (terms[0] / len(rows)).backward()
            torch.nn.utils.clip_grad_norm_(weights, _MAX_GRADIENT_NORM, foreach=True)
            self.optimizer.param_groups[0]["lr"] = self.settings.lr * min(1, step / _WARM_UP_STEPS)
            self.optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(averages, weights, _AVERAGING / (step + _AVERAGING - 1))
                sums += terms
            advance(len(rows))
            if step % 100 == 0 and not sums.isfinite().all():  # each check makes a GPU wait
                break
        return (sums / len(loader.data)).tolist()

    @torch.no_grad()
    def validate(self, loader: Loader) -> list[float]:
        """Return the same terms for `average`, with no cutout and the same noise every time."""
        sums = torch.zeros(3, dtype=torch.float64, device=self.model.device)
        for rows, images in loader.raw_batches(0):
            x = self._scale(images)
            sums += self._terms(self.average, x, x, rows, 0)
        return (sums / len(loader.data)).tolist()

    def is_finite(self) -> bool:
        """Tell whether no weight is NaN or infinite."""
        return all(weights.isfinite().all() for weights in self.parameters())

    def _terms(
        self, model: VAE, x: torch.Tensor, target: torch.Tensor, rows: Int64s, epoch: int
    ) -> torch.Tensor:
        mu, logvar = model(x).values()
        noise = Noise(rows, epoch, self.settings.seed, x.device)
        z = mu + noise.normal(Stream.LATENT, mu.shape[1:]) * (logvar / 2).exp()
        error = binary_cross_entropy_with_logits(model.logits(z), target, reduction="sum")
        kl = (mu.square() + logvar.exp() - 1 - logvar).sum() / 2
        return torch.stack([error + self.settings.beta * kl, error, kl])
