from collections.abc import Callable, Sequence

from ._cpu import _Array, _Crops, _Rule

LIBJPEG_VERSION: str

def decode_images(
    items: Sequence[object],
    extents: _Array | None,
    upright: bool,
    rule: _Rule,
    crops: _Crops | None,
    out: _Array,
    instruction_set: int,
    threads: int,
    check_cancelled: Callable[[], None],
    /,
) -> tuple[_Array, _Array, _Array]: ...
