"""The CUDA kernel: a C library beside the CPU extension, where nvcc could build one."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from ... import _cpu
from ...errors import cause
from ..call import Call, native_call

LIBRARY = Path(_cpu.__file__).with_name("libpylatent_cuda.so")


class CallStruct(ctypes.Structure):
    """The struct Call of csrc/preprocess/call.h."""

    _fields_ = (
        ("images", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
        ("constants", ctypes.c_char_p),
        ("boxes", ctypes.c_void_p),
        ("shifts", ctypes.c_void_p),
        ("flips", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("channels_last", ctypes.c_bool),
    )


def run(call: Call, out: torch.Tensor) -> None:
    """Write the result into `out`, on torch's current stream."""
    device, struct = out.device, CallStruct(*native_call(call, out))
    if reason := problem(device):
        raise RuntimeError(f"preprocess: the cuda backend cannot run: {reason}")
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream(device).cuda_stream
        failure = _library().preprocess(struct, device.index, stream)
    if failure:
        raise RuntimeError(f"preprocess: the CUDA kernel failed on {device}: {failure.decode()}")


@cache
def problem(device: torch.device) -> str | None:
    """Return why the kernel cannot run on this device, or None if it can."""
    if device.type != "cuda":
        return f"it needs images on a GPU, not on {device}"
    if not LIBRARY.exists():
        report = LIBRARY.with_name("cuda_build.txt").read_text(errors="replace")
        reason = " ".join(report.split())[:300]
        return f"it was not built ({reason}). Install pylatent again with a working nvcc on PATH"
    try:
        library = _library()
    except OSError as error:
        return f"its library does not load ({cause(error)}). Install pylatent again"
    driver, built = library.driver_version(), library.built_version()
    if driver == 0:
        return "there is no NVIDIA driver"
    if driver // 1000 < built // 1000:
        return (
            f"the driver supports CUDA {_dotted(driver)}, but the kernel was built with "
            f"{_dotted(built)}. Update the driver, or install pylatent again with an older nvcc"
        )
    if no_gpu := gpu_problem():
        return no_gpu
    with torch.cuda.device(device):
        failure: bytes | None = library.check_device(torch.cuda.current_device())
    return f"{failure.decode()}, on {device}" if failure else None


def gpu_problem() -> str | None:
    """Return why torch cannot use a GPU, or None if it can."""
    if torch.cuda.is_available():
        return None
    return "torch finds no GPU" if torch.backends.cuda.is_built() else "this torch is a CPU build"


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIBRARY))
    library.preprocess.argtypes = (ctypes.POINTER(CallStruct), ctypes.c_int, ctypes.c_void_p)
    library.preprocess.restype = library.check_device.restype = ctypes.c_char_p
    return library
