"""Reading what torch.save wrote, zip or legacy, without running any code from it.

torch.load(weights_only=True) rejects a whole file over one NumPy scalar or optimiser object in it.
Here only dicts, tensors and a script's arguments are rebuilt, and every other name in the pickle is
an inert stand-in.
"""

from collections import OrderedDict
from types import SimpleNamespace
from typing import IO, Any, NamedTuple
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import torch

from .archives import data_offset
from .compression import first_bytes
from .pickles import Unpickler, numpy_stand_in
from .remote import AnyPath, peek

ZIP_MAGIC = b"PK\x03\x04"
MAX_BYTES = 64 << 30
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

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


class TensorLocation(NamedTuple):
    """Where a tensor lies in its storage, in elements."""

    key: str
    dtype: torch.dtype
    start: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


def read_torch_file(path: AnyPath) -> object:
    """Return the saved object, with its tensors on the CPU."""
    return _load(path, _TensorReader)[0]


def locate_tensors(path: AnyPath, is_glance: bool = False) -> tuple[object, dict[str, int]]:
    """Return the saved object with a location for each tensor, and each storage's offset.

    For a glance, a remote file is not downloaded.
    """
    return _load(path, _TensorLocator, is_glance)


def _load(
    path: AnyPath, kind: "type[_TensorReader]", is_glance: bool = False
) -> tuple[object, dict[str, int]]:
    """Unpickle the file, then let the unpickler visit the data of each storage."""
    with peek(path) if is_glance else path.open("rb") as file:
        if first_bytes(file).startswith(ZIP_MAGIC):
            with ZipFile(file) as archive:
                members = _members(archive)
                with archive.open(members["data.pkl"]) as pickled:
                    unpickler = kind(pickled, sum(info.file_size for info in members.values()))
                    saved = unpickler.load()
                for key in unpickler.storages:
                    unpickler.visit_member(key, archive, members[f"data/{key}"], file)
            return saved, unpickler.offsets
        magic, _protocol, _system = (_TensorReader(file, 0).load() for _ in range(3))
        if magic != _LEGACY_MAGIC:
            raise ValueError("it is a pickle, but torch.save did not write it")
        unpickler = kind(file, path.stat().st_size)
        saved = unpickler.load()
        keys = _TensorReader(file, 0).load()  # in the order of the data
        if sorted(keys) != sorted(unpickler.storages):
            raise ValueError("its list of tensors is damaged")
        for key in keys:
            file.seek(8, 1)  # the length, which the pickle has given already
            unpickler.visit(key, file)
        return saved, unpickler.offsets


def _members(archive: ZipFile) -> dict[str, ZipInfo]:
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "constants.pkl" in members:
        raise ValueError("it is a TorchScript program, not saved weights")
    if "data.pkl" not in members:
        raise ValueError("it is a zip archive, but torch.save did not write it")
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise ValueError("it was saved on a big-endian machine")
    return members


class _Inert:
    """An object that accepts whatever a pickle does to it, and keeps nothing."""

    def _ignore(self, *arguments: object, **keywords: object) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _TensorReader(Unpickler):
    """An unpickler that allocates each storage, and fills it when visiting its data."""

    def __init__(self, file: IO[bytes], bytes_in_file: int) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Any] = {}
        self.offsets: dict[str, int] = {}
        self._bytes_left = min(bytes_in_file, MAX_BYTES)

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so it gets new or immutable objects.
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("argparse", "Namespace"):
            return SimpleNamespace
        if module.partition(".")[0] == "torch":
            if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
                return lambda *arguments: self._tensor(*arguments[:4])
            if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
                return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})

    def persistent_load(self, reference: Any) -> object:
        if reference[0] == "module":  # a legacy file's class, with its source text
            return reference[1]
        _, dtype, key, _device, count, *view = reference
        return self._storage(key, dtype, count, view[0][1] if view and view[0] else 0)

    def _storage(self, key: str, dtype: torch.dtype, count: int, start: int) -> object:
        if key not in self.storages:
            self._bytes_left -= count * dtype.itemsize
            if self._bytes_left < 0:
                raise ValueError("it is cut short, or declares more than 64 GiB of tensors")
            self.storages[key] = torch.empty(count, dtype=dtype, device="cpu")
        return self.storages[key][start:]

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any) -> object:
        tensor = storage.as_strided(shape, strides, storage.storage_offset() + offset)
        # An expanded tensor can claim any size, and is never a weight.
        return tensor if tensor.numel() <= storage.numel() else _Inert()

    def visit(self, key: str, file: Any) -> None:
        storage = self.storages[key]
        if storage.nbytes and file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
            raise ValueError("it is cut short")

    def visit_member(self, key: str, archive: ZipFile, info: ZipInfo, file: IO[bytes]) -> None:
        with archive.open(info) as data:
            self.visit(key, data)


class _TensorLocator(_TensorReader):
    """An unpickler that reads no tensor data. Its `storages` hold only their sizes in bytes."""

    def find_class(self, module: str, name: str) -> Any:
        return numpy_stand_in(module, name) or super().find_class(module, name)

    def _storage(self, key: str, dtype: torch.dtype, count: int, start: int) -> TensorLocation:
        self.storages[key] = count * dtype.itemsize
        return TensorLocation(key, dtype, start)

    def _tensor(
        self, storage: TensorLocation, offset: int, shape: Any, strides: Any
    ) -> TensorLocation:
        start = storage.start + offset
        last = start + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if all(shape) and not 0 <= last * storage.dtype.itemsize < self.storages[storage.key]:
            raise ValueError(f"it declares the shape {tuple(shape)}, which its data does not fill")
        return storage._replace(start=start, shape=tuple(shape), strides=tuple(strides))

    def visit(self, key: str, file: Any) -> None:
        self.offsets[key] = file.tell()
        file.seek(self.storages[key], 1)

    def visit_member(self, key: str, archive: ZipFile, info: ZipInfo, file: IO[bytes]) -> None:
        if info.compress_type != ZIP_STORED or info.file_size < self.storages[key]:
            raise ValueError("its tensors are compressed or cut short")
        self.offsets[key] = data_offset(file, info.header_offset)
