"""The precisions that a model can run in, and torch's switches for them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch


class Precision(NamedTuple):
    """One choice of the `precision` option."""

    dtype: torch.dtype
    float32_as: str  # torch's name for the arithmetic on float32 tensors
    tolerance: float  # the largest relative L2 error from float32 that extraction accepts
    device_types: tuple[str, ...]


PRECISIONS = {
    "fp32": Precision(torch.float32, "ieee", 1e-4, ("cpu", "cuda")),
    "tf32": Precision(torch.float32, "tf32", 1e-2, ("cuda",)),
    "fp16": Precision(torch.float16, "ieee", 1e-2, ("cuda",)),
    "bf16": Precision(torch.bfloat16, "ieee", 5e-2, ("cpu", "cuda")),
}

# The switches are global. GPU work is only queued under them, so threads can take turns cheaply.
_switches = threading.RLock()
# By backend and operation. torch's public attributes have no setter for ("mkldnn", "all").
_read, _write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


@contextmanager
def precision_context(
    device: torch.device, float32_as: str = "ieee", tune: bool | None = None
) -> Iterator[None]:
    """Turn off gradients and autocast, and run float32 as stated, whatever the program has set.

    `tune` says whether cuDNN times its algorithms on each new shape.
    """
    with ExitStack() as restore, torch.no_grad(), torch.autocast(device.type, enabled=False):
        if device.type == "cuda":
            restore.enter_context(_switches)
            _set_for_gpu(restore, float32_as)
            if tune is not None:
                _set_attribute(restore, torch.backends.cudnn, "benchmark", tune)
        else:
            for operation in "conv", "matmul":
                if _read("mkldnn", operation) not in ("none", "ieee"):
                    _restore_later(restore, "mkldnn", operation)
                    _write("mkldnn", operation, "ieee")
        yield


def own_tf32_switches() -> None:
    """In a process of pylatent's own, set the switches so that `cudnn.flags` in a model works."""
    torch.backends.cudnn.allow_tf32 = True


def _set_for_gpu(restore: ExitStack, wanted: str) -> None:
    """Keep torch's older switches in step where possible, since reading them raises otherwise."""
    _restore_later(restore, "cuda", "matmul")  # torch.compile sets it too
    with suppress(RuntimeError):  # they are out of step already
        older = torch.get_float32_matmul_precision()
        if (older == "highest") != (wanted == "ieee"):
            _restore_later(restore, "mkldnn", "matmul")
            restore.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest" if wanted == "ieee" else "high")
    _write("cuda", "matmul", wanted)
    # cuDNN's switches start in a state that nothing can set again, so their parent is tried first.
    _restore_later(restore, "cuda", "all")
    _write("cuda", "all", wanted)
    explicit = [operation for operation in ("conv", "rnn") if _read("cuda", operation) != wanted]
    for operation in explicit:
        _restore_later(restore, "cuda", operation)
    if len(explicit) == 2 and wanted == "ieee":
        with suppress(RuntimeError):
            _set_attribute(restore, torch.backends.cudnn, "allow_tf32", False)
    for operation in explicit:
        _write("cuda", operation, wanted)


def _set_attribute(restore: ExitStack, owner: object, name: str, value: bool) -> None:
    restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _restore_later(restore: ExitStack, backend: str, operation: str) -> None:
    """Note a switch's own value. Its parents are cleared meanwhile, or it would show theirs."""
    parents = [("generic", "all"), (backend, "all")][: 1 if operation == "all" else 2]
    with _switches, ExitStack() as cleared:
        for parent in parents:
            cleared.callback(_write, *parent, _read(*parent))
            _write(*parent, "none")
        restore.callback(_write, backend, operation, _read(backend, operation))
