"""A run's options, checked, with their defaults filled in."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ...common.ranks import Rank
from ...errors import PylatentError
from ...models.inference.precision import PRECISIONS

STORE_DTYPES = ("float32", "float16")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `extract` that are not the source's or the model's."""

    devices: tuple[str, ...]  # under Ray, the one kind that actors use
    ray: str | None
    share: Rank
    share_origin: str  # the option or the variables that set it
    precision: str
    store_dtype: str
    batch_size: int | None
    compile: bool
    threads: int
    overwrite: bool
    allow_skips: bool
    prune: bool
    action_order: str | None

    def __post_init__(self) -> None:
        _check_choice("precision", self.precision, list(PRECISIONS))
        _check_choice("store_dtype", self.store_dtype, STORE_DTYPES)
        if self.batch_size is not None and operator.index(self.batch_size) < 1:
            raise PylatentError(
                f"`batch_size={self.batch_size!r}`: is too small. It must be at least 1."
            )
        if "cpu" in self.devices and "cpu" not in PRECISIONS[self.precision].device_types:
            raise PylatentError(
                f"`precision={self.precision!r}`: needs a GPU. On the CPU, use fp32 or bf16."
            )


def _check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise PylatentError(f"`{option}={value!r}`: is unknown. Choose from: {', '.join(choices)}.")
