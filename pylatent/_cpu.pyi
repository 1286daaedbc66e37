from collections.abc import Iterable, Sequence

def instruction_sets() -> list[str]: ...
def forked() -> bool: ...
def preprocess(
    images: int,
    shape: Sequence[int],
    strides: Sequence[int],
    constants: bytes,
    boxes: int,
    shifts: int,
    flips: int,
    out: int,
    dtype: int,
    channels_last: bool,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def resample(
    source: int, count: int, length: int, inner: int, firsts: bytes, weights: bytes, to: int, /
) -> None: ...
def draw(
    ids: int,
    count: int,
    seed: int,
    epoch: int,
    height: int,
    width: int,
    cutout: int,
    probability: float,
    inside: bool,
    crop_padding: int,
    boxes: int,
    shifts: int,
    flips: int,
    /,
) -> None: ...
def digest(spans: Sequence[tuple[int, int]], threads: int, /) -> int: ...
def address_of(array: object, /) -> int: ...
def yield_same(iterables: list[Iterable[object]], objects: list[object], /) -> bool: ...
def encoder_sets() -> list[str]: ...
def fma_loop(rounds: int, /) -> float: ...

class Encoder:
    def __init__(
        self,
        size: int,
        channels: int,
        padding: int,
        convolutions: Sequence[tuple[int, int, int]],
        linears: Sequence[tuple[int, int, int]],
        instruction_set: int,
        /,
    ) -> None: ...
    def encode(
        self,
        images: int,
        count: int,
        strides: Sequence[int],
        constants: bytes,
        out: int,
        threads: int,
        /,
    ) -> None: ...
    def multiplications(self) -> int: ...
