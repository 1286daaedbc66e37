from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy.typing as npt

_Array: TypeAlias = npt.NDArray[Any]
_Rule: TypeAlias = tuple[int, int, int, int, int, float, bool, int, tuple[int, int, int, bool]]
_Crops: TypeAlias = tuple[_Array | None, _Array | None, int, int, float, float]

MAX_PIXELS: int
MAX_FILE_BYTES: int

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
def fit_images(
    images: _Array,
    rule: _Rule,
    crops: _Crops | None,
    out: _Array,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def fit_steps(
    rule: _Rule, rows: int, columns: int, /
) -> tuple[list[int], tuple[int, int], list[int], int, int]: ...
def crop_box(crops: _Crops, rows: int, columns: int, /) -> list[int]: ...
def resize_sets() -> list[str]: ...
def read_file(path: bytes, max_bytes: int, /) -> tuple[bytes, tuple[int, int, int, int]]: ...
def read_ranges(descriptor: int, extents: _Array, /) -> tuple[bytes, _Array]: ...
def list_folder(path: bytes, /) -> tuple[bytes, bytes]: ...
def naturally_sorted(names: bytes, /) -> bytes: ...

TAR_WINDOW: int

def list_tar_files(
    source: int | Callable[[int], bytes],
    offset: int,
    most: int,
    head_bytes: int,
    stop_suffixes: Sequence[str],
    is_utf8: bool,
    /,
) -> tuple[bytes, bytes, list[bytes], int]: ...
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

_Sides: TypeAlias = Sequence[int]
_Scalings: TypeAlias = tuple[int, int, int]

class Convolution:
    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: Sequence[_Sides],
        weights: int,
        bias: int,
        instruction_set: int,
        /,
    ) -> None: ...
    def run(
        self,
        images: int,
        shape: Sequence[int],
        is_bytes: bool,
        scalings: _Scalings,
        out_size: _Sides,
        out: int,
        shortcut: int,
        relu: bool,
        moments: int,
        threads: int,
        /,
    ) -> None: ...

def find_moments(
    images: int, shape: Sequence[int], moments: int, instruction_set: int, threads: int, /
) -> None: ...
def group_scalings(
    moments: int,
    images: int,
    channels: int,
    groups: int,
    epsilon: float,
    weight: int,
    bias: int,
    out: int,
    /,
) -> None: ...
def apply_scalings(
    images: int,
    shape: Sequence[int],
    scalings: _Scalings,
    out: int,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def gelu(values: int, count: int, out: int, instruction_set: int, threads: int, /) -> None: ...
def attend(
    queries: Sequence[int],
    keys: Sequence[int],
    values: Sequence[int],
    shape: Sequence[int],
    scale: float,
    out: int,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def max_pool(
    images: int,
    shape: Sequence[int],
    window: Sequence[_Sides],
    out_size: _Sides,
    out: int,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def set_spare_maps(count: int, /) -> int: ...
def set_spare_bytes(count: int, /) -> int: ...

class StoreFiles:
    def __init__(
        self,
        folders: Sequence[bytes],
        piece_starts: _Array,
        piece_shard: _Array,
        piece_row_in_shard: _Array,
        name_bytes: _Array,
        name_offsets: _Array,
        /,
    ) -> None: ...

class StoreColumn:
    def __init__(
        self,
        store: StoreFiles,
        dtype: npt.DTypeLike,
        row_shape: Sequence[int],
        values: tuple[str, str],
        row_bytes: int,
        items: tuple[str, str] | None,
        item_dtype: npt.DTypeLike | None,
        /,
    ) -> None: ...
    def take(self, key: object, /) -> _Array | None: ...
