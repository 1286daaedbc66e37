"""The training batches of openai/ebm_code_release ("ebm"), which trains energy-based models."""

from typing import Any, Literal, NamedTuple

import torch

from ...common.tensors import Images, as_tensor
from ...kernels import Preprocess
from ...kernels.call import PerImage
from ...kernels.draws import Ids
from ...kernels.memory import to_device
from ...kernels.noise import Noise, Stream

_SIGMA = 0.3


class _Rule(NamedTuple):
    divisor: int  # of a byte
    noise_from: float | None  # the noise is uniform over 1/256 from here, in units of that width
    classes: int | None  # None: the labels are not made one-hot


RECIPES = {
    "cifar10": _Rule(256, 0.0, 10),
    "mnist": _Rule(256, 0.0, 10),
    "imagenet": _Rule(256, 0.0, 1000),
    "cifar100": _Rule(255, -0.5, 100),
    "svhn": _Rule(255, -0.5, 10),
    "imagenet32": _Rule(255, -0.5, 1000),
    "dtd": _Rule(255, -0.5, None),
    "celeba": _Rule(255, None, None),
    "dsprites": _Rule(255, None, 3),
}


class EbmBatch(NamedTuple):
    """A corrupted copy of a batch, the batch itself and its labels."""

    corrupted: torch.Tensor
    images: torch.Tensor
    labels: torch.Tensor


class EbmRecipe(torch.nn.Module):
    """A transform that scales, dequantises and corrupts images as ebm does, with one-hot labels.

    Args:
        name: one of RECIPES.
        corruption: "gaussian" adds noise of sigma 0.3; "uniform" is noise alone.
        rescale: multiplies the images of cifar10, mnist and imagenet.
        noise: whether to dequantise.
        options: those of `Preprocess`, except `mean` and `std`.
    """

    def __init__(
        self,
        name: str,
        corruption: Literal["gaussian", "uniform"] = "gaussian",
        *,
        rescale: float = 1.0,
        noise: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if name not in RECIPES:
            raise ValueError(f"EbmRecipe: name must be one of {', '.join(RECIPES)}, got {name!r}")
        if corruption not in ("gaussian", "uniform"):
            raise ValueError(
                f"EbmRecipe: corruption must be gaussian or uniform, got {corruption!r}"
            )
        self.name, self.rule, self.corruption = name, RECIPES[name], corruption
        self.rescale, self.noise = rescale, noise
        if rescale != 1 and self.rule.divisor != 256:
            raise ValueError(f"EbmRecipe: ebm does not rescale {name}; leave rescale out")
        self.dtype = options.pop("dtype", torch.float32)  # half types round after the noise
        if name == "dsprites":
            options.setdefault("max_value", 1.0)
        self.preprocess = Preprocess(0.0, self.rule.divisor / 255, **options)

    def forward(self, images: Images, labels: PerImage, ids: Ids, epoch: int) -> EbmBatch:
        """Transform (N, H, W, C) images and labels. A missing label, -1, gives a row of zeros."""
        x = self.preprocess(images, ids, epoch)
        labels = as_tensor(labels)
        noise = Noise(ids, epoch, self.preprocess.seed, x.device)
        if x.ndim != 4 or not len(x) == len(noise) == len(labels):
            raise ValueError(
                f"EbmRecipe: got {len(noise)} ids and {len(labels)} labels for images of shape "
                f"{tuple(images.shape)}; give (N, H, W, C) with an id and a label each"
            )
        if self.noise and self.rule.noise_from is not None:
            # With 16 bits, a byte plus its noise is exact in float32, and never the next byte.
            uniform = noise.uniform(Stream.DEQUANTISATION, x.shape[1:], bits=16)
            x.add_(uniform.add_(self.rule.noise_from), alpha=1 / 256)
        if self.name == "imagenet":
            x.clamp_(0, 1)
        if self.noise or self.name != "cifar10":  # as in ebm
            x.mul_(self.rescale)
        corrupted = torch.empty_like(x, dtype=self.dtype).copy_(self._corrupted(x, noise))
        return EbmBatch(corrupted, x.to(self.dtype), self._one_hot(labels, x.device))

    def _corrupted(self, x: torch.Tensor, noise: Noise) -> torch.Tensor:
        if self.corruption == "gaussian":
            return noise.normal(Stream.CORRUPTION, x.shape[1:]).mul_(_SIGMA).add_(x)
        if self.name == "dsprites":
            return noise.normal(Stream.CORRUPTION, x.shape[1:]).mul_(0.5).add_(0.5)
        return noise.uniform(Stream.CORRUPTION, x.shape[1:]).mul_(self.rescale)

    def _one_hot(self, labels: torch.Tensor, device: torch.device) -> torch.Tensor:
        classes = self.rule.classes
        if classes is None or labels.ndim > 1 or labels.is_floating_point():
            return to_device(labels, device)
        if (labels >= classes).any():
            raise ValueError(
                f"EbmRecipe: {self.name} has {classes} classes, but a label is {int(labels.max())}"
            )
        one_hot = to_device(labels, device)[:, None] == torch.arange(classes, device=device)
        return one_hot.to(self.dtype)

    def extra_repr(self) -> str:
        """Describe the settings, for `repr`."""
        return f"{self.name}, {self.corruption}, rescale={self.rescale}, noise={self.noise}"
