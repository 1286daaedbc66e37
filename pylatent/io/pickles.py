"""Reading NumPy arrays from a pickle without running anything that the pickle names."""

import pickle
import re
import struct
from typing import IO, Any

import numpy as np

_NUMERIC_DTYPE = re.compile(r"[biuf][1248]")


class _Dtype:
    def __init__(self, code: Any, *_: object) -> None:
        self.code, self.order = _text(code), "="

    def __setstate__(self, state: Any) -> None:
        self.order = _text(state[1])


class _Array:
    """An array as the pickle describes it. NumPy sees it only once `to_array` has checked it."""

    def __init__(self, data: Any = b"", dtype: Any = None, shape: Any = (), order: Any = "C"):
        self.parts = data, dtype, shape, order

    def __setstate__(self, state: Any) -> None:
        shape, dtype, column_major, data = state[-4:]
        self.parts = data, dtype, shape, "F" if column_major else "C"


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


def to_array(value: Any) -> Any:
    """Convert an unpickled array, list or tuple to a NumPy array. Return other values as is."""
    if isinstance(value, list | tuple):
        items = [to_array(item) if isinstance(item, _Array) else item for item in value]
        scalars = int | float | str | bytes
        if not all(isinstance(item, scalars) or getattr(item, "size", 0) == 1 for item in items):
            raise ValueError("it holds a list of something other than numbers or names")
        return np.array(items)
    if not isinstance(value, _Array):
        return value
    data, dtype, shape, order = value.parts
    if not isinstance(dtype, _Dtype) or not _NUMERIC_DTYPE.fullmatch(dtype.code):
        raise ValueError("it holds an array of something other than numbers")
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, dtype.order + dtype.code).reshape(shape, order=order)


def numpy_stand_in(module: str, name: str) -> Any:
    """Return a harmless substitute for a name that NumPy's pickles use, or None for any other."""
    # Each is a new object, since a pickle can set attributes on it.
    if (module, name) == ("_codecs", "encode"):  # Python 3's bytes at protocol 2
        return lambda text, _: str.encode(text, "latin1")
    if module.partition(".")[0] != "numpy":
        return None
    return {
        "ndarray": name,
        "dtype": lambda *arguments: _Dtype(*arguments),
        "_reconstruct": lambda *_: _Array(),
        "_frombuffer": lambda *arguments: _Array(*arguments),
        "scalar": lambda dtype, data: _Array(data, dtype),
    }.get(name)


class Unpickler(pickle._Unpickler):
    """The pure-Python unpickler. The C one allocates a memo as long as any damaged index says."""

    def _load_bytearray(self: Any) -> None:
        """Read before allocating, since the declared length may be damaged."""
        self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: _load_bytearray}

    def load(self) -> Any:
        """Return the pickled object. Raise UnpicklingError if the file is damaged."""
        try:
            return super().load()
        except (EOFError, IndexError, KeyError, MemoryError, struct.error) as error:
            raise pickle.UnpicklingError("it is cut short, or is no pickle") from error


class _ArrayUnpickler(Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := numpy_stand_in(module, name)) is None:
            raise ValueError(f"it is a pickle that asks for {module}.{name}, which is never run")
        return stand_in


def read_dict(stream: IO[bytes]) -> dict[str, Any]:
    """Read a dict pickled by Python 2 or 3, with str keys. Convert its values with `to_array`."""
    saved = _ArrayUnpickler(stream, encoding="bytes").load()
    if not isinstance(saved, dict):
        raise ValueError("it is a pickle, but not of a dict")
    return {_text(key): value for key, value in saved.items()}
