"""Reads what torch.save wrote, zip or legacy, without running anything from it.

torch.load(weights_only=True) refuses a whole file over one NumPy scalar or optimiser object in it.
Here only dicts and tensors are rebuilt, and every other name in the pickle is an inert stand-in.
"""

import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from .archives import data_offset
from .pickles import Unpickler, numpy_stand_in

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
MAX_BYTES = 64 << 30

_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}


def read_torch_file(path: Path) -> object:
    """The saved object, with its tensors on the CPU."""
    with path.open("rb") as file:
        is_zip = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        file.seek(0)
        return _read_zip(file) if is_zip else _read_legacy(file, path.stat().st_size)


def locate_tensors(path: Path) -> tuple[object, dict[str, int]]:
    """The saved object with a `Place` for each tensor, and each storage's offset. None is read."""
    with path.open("rb") as file:
        is_zip = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        file.seek(0)
        offsets = {}
        if is_zip:
            with zipfile.ZipFile(file) as archive:
                members = _members(archive)
                with archive.open(members["data.pkl"]) as pickled:
                    saved = (locator := _Locator(pickled)).load()
                for key, size in locator.sizes.items():
                    info = members[f"data/{key}"]
                    if info.compress_type != zipfile.ZIP_STORED or info.file_size < size:
                        raise ValueError("its tensors are compressed or cut short")
                    offsets[key] = data_offset(file, info.header_offset)
        else:
            _pass_legacy_header(file)
            saved = (locator := _Locator(file)).load()
            for key in _legacy_keys(file, locator.sizes):
                offsets[key] = file.seek(8, 1)
                file.seek(locator.sizes[key], 1)
    return saved, offsets


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "constants.pkl" in members:
        raise ValueError("it is a TorchScript program, not saved weights")
    if "data.pkl" not in members:
        raise ValueError("it is a zip archive, but torch.save did not write it")
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise ValueError("it was saved on a big-endian machine")
    return members


def _read_zip(file: IO[bytes]) -> object:
    with zipfile.ZipFile(file) as archive:
        members = _members(archive)
        with archive.open(members["data.pkl"]) as pickled:
            unpickler = _InertUnpickler(pickled, sum(info.file_size for info in members.values()))
            saved = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(members[f"data/{key}"]) as data:
                _fill(storage, data)
    return saved


def _pass_legacy_header(file: IO[bytes]) -> None:
    magic, _protocol, _system = (_InertUnpickler(file, 0).load() for _ in range(3))
    if magic != _LEGACY_MAGIC:
        raise ValueError("it is a pickle, but torch.save did not write it")


def _legacy_keys(file: IO[bytes], used: Iterable[str]) -> list[str]:
    """The storages, in the order in which they follow."""
    keys: list[str] = _InertUnpickler(file, 0).load()
    if sorted(keys) != sorted(used):
        raise ValueError("its list of tensors is damaged")
    return keys


def _read_legacy(file: IO[bytes], size: int) -> object:
    _pass_legacy_header(file)
    unpickler = _InertUnpickler(file, size)
    saved = unpickler.load()
    for key in _legacy_keys(file, unpickler.storages):
        file.read(8)  # the length, which the pickle has given already
        _fill(unpickler.storages[key], file)
    return saved


def _fill(storage: torch.Tensor, file: Any) -> None:
    if storage.nbytes and file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise ValueError("it is cut short")


class _Inert:
    """Accepts whatever a pickle does to an object, and keeps none of it."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def _ignore(self, *arguments: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _InertUnpickler(Unpickler):
    def __init__(self, file: IO[bytes], bytes_in_file: int) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, torch.Tensor] = {}
        self._bytes_left = min(bytes_in_file, MAX_BYTES)

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so it gets new or immutable objects.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] == "torch":
            if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
                return lambda *arguments: _view(*arguments[:4])
            if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
                return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})

    def persistent_load(self, reference: Any) -> object:
        if reference[0] == "module":  # a legacy file's class, with its source text
            return reference[1]
        _, dtype, key, _device, count, *view = reference
        if key not in self.storages:
            self._bytes_left -= count * dtype.itemsize
            if self._bytes_left < 0:
                raise ValueError("it is cut short, or declares more than 64 GiB of tensors")
            self.storages[key] = torch.empty(count, dtype=dtype, device="cpu")
        start = view[0][1] if view and view[0] else 0
        return self.storages[key][start:]


def _view(storage: torch.Tensor, offset: int, shape: Any, strides: Any) -> object:
    tensor = storage.as_strided(shape, strides, storage.storage_offset() + offset)
    # An expanded tensor can claim any size. No weight is one.
    return tensor if tensor.numel() <= storage.numel() else _Inert()


class Place(NamedTuple):
    """Where a tensor lies in its storage, in elements."""

    key: str
    dtype: torch.dtype
    start: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


class _Locator(_InertUnpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, 0)
        self.sizes: dict[str, int] = {}  # of each storage, in bytes

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("torch") and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: self._place(*arguments[:4])
        return numpy_stand_in(module, name) or super().find_class(module, name)

    def persistent_load(self, reference: Any) -> object:
        if reference[0] == "module":
            return reference[1]
        _, dtype, key, _device, count, *view = reference
        self.sizes[key] = count * dtype.itemsize
        return Place(key, dtype, view[0][1] if view and view[0] else 0)

    def _place(self, storage: Place, offset: int, shape: Any, strides: Any) -> Place:
        start = storage.start + offset
        last = start + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if all(shape) and not 0 <= last * storage.dtype.itemsize < self.sizes[storage.key]:
            raise ValueError(f"it declares the shape {tuple(shape)}, which its data does not fill")
        return storage._replace(start=start, shape=tuple(shape), strides=tuple(strides))
