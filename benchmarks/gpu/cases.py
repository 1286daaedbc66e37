"""The benchmarks of `make gpu-check`, the most important first. To add one, add its line here."""

from collections.abc import Callable
from typing import Any

import torch

from ..harness.contest import COMPILED, EAGER, Table
from . import arrays, photos


class Case:
    """A call of `function(device, *arguments, **options)`, which may take up to `seconds`.

    It returns tables. A row replaces any earlier one of the same name.
    """

    def __init__(
        self,
        name: str,
        seconds: float,
        function: Callable[..., dict[str, Table]],
        *arguments: Any,
        **options: Any,
    ) -> None:
        self.name, self.seconds = name, seconds
        self._function, self._arguments, self._options = function, arguments, options

    def __call__(self, device: torch.device) -> dict[str, Table]:
        return self._function(device, *self._arguments, **self._options)


def _photos(network: str, precision: str, seconds: float = 75, **options: Any) -> Case:
    name = ", ".join([network, precision, *options])
    return Case(name, seconds, photos.beside_the_script, network, precision, **options)


RESNET, VIT, VAE = photos.NETWORKS
CASES = (
    Case("Kernels", 45, arrays.kernels, [EAGER], rounds=5),
    _photos(VAE, "bf16"),
    _photos(RESNET, "bf16"),
    _photos(VAE, "fp32"),
    _photos(VIT, "bf16"),
    _photos(RESNET, "fp32"),
    _photos(VIT, "fp32"),
    Case("Two workers", 75, photos.two_workers, RESNET, "bf16"),
    _photos(VAE, "bf16", 180, compile=True),
    Case("Kernels, beside torch.compile", 90, arrays.kernels, [EAGER, COMPILED], rounds=11),
    Case("Episodes", 120, arrays.episodes, rounds=2),
    _photos(RESNET, "bf16", 180, compile=True),
    _photos(VIT, "bf16", 180, compile=True),
)
