"""A GPU's streams, events, graphs and memory over CPU tensors, as late as CUDA would allow.

A copy or replay runs only once something that depends on it is needed. So code that omits a wait,
or reuses a buffer too early, computes with the wrong data.
"""

import contextlib
import math
import threading
import time
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pylatent.common import gpus
from pylatent.extraction import verification
from pylatent.extraction.encoders import ring, runner
from pylatent.extraction.options import devices

_device_is_working = threading.RLock()
_thread = threading.local()


def is_on_the_card():
    return bool(getattr(_thread, "is_on_the_card", None))


def is_capturing():
    return getattr(_thread, "graph", None) is not None


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(_thread, name, None)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


class Stream:
    def __init__(self, device):
        self.queue, self.done = [], 0

    def run_until(self, length):
        with _device_is_working, _disable_current_modes():
            while self.done < length:
                step, self.queue[self.done] = self.queue[self.done], None
                self.done += 1
                step()

    def synchronize(self):
        self.run_until(len(self.queue))

    def wait_stream(self, other):
        length = len(other.queue)
        self.queue.append(lambda: other.run_until(length))


class Event:
    def __init__(self, **options):
        self._time = None

    def record(self, stream):
        stream.queue.append(lambda: setattr(self, "_time", time.perf_counter()))
        self._stream, self._length = stream, len(stream.queue)

    def synchronize(self):
        self._stream.run_until(self._length)

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Graph:
    """Replays the recorded operations into the very tensors that they first gave."""

    def __init__(self):
        self.steps = []

    def record(self, operation, arguments, keywords, result):
        def step():
            again = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                old.copy_(new)

        self.steps.append(step)

    def replay(self):
        _thread.stream.queue.extend(self.steps)


class Card:
    """Counts the bytes of all tensors that are made on it, and refuses more than `memory`."""

    def __init__(self, memory, error):
        self.memory, self.peak, self.opened = memory, 0, []
        self._error, self._sizes = error, {}

    @property
    def allocated(self):
        return sum(list(self._sizes.values()))

    def allocate(self, arguments, result):
        old = {id(storage) for storage in _storages(arguments)}
        for storage in _storages(result):
            if id(storage) not in old and id(storage) not in self._sizes:
                if self.allocated + storage.nbytes() > self.memory:
                    raise self._error()
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
        self.peak = max(self.peak, self.allocated)

    @contextlib.contextmanager
    def use(self, device):
        operations = contextlib.nullcontext() if is_on_the_card() else _Operations(self)
        with _setting("is_on_the_card", True), operations:
            yield


def _storages(values):
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class _Operations(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        stream, keywords = getattr(_thread, "stream", None), keywords or {}
        if operation.is_view or operation is torch.ops.aten.lift_fresh.default:
            return operation(*arguments, **keywords)
        if stream and not is_capturing():
            if operation is torch.ops.aten.copy_.default:
                stream.queue.append(lambda: operation(*arguments))
                return arguments[0]
            stream.synchronize()  # its own stream's earlier work, and what that waits for
        result = operation(*arguments, **keywords)
        self._card.allocate((arguments, keywords), result)
        if is_capturing():
            _thread.graph.record(operation, arguments, keywords, result)
        return result


def _pinned_like(tensor):
    with _disable_current_modes():
        return torch.empty(tensor.shape, dtype=tensor.dtype)


def _out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory.")


def simulate(monkeypatch, memory=math.inf, error=_out_of_memory, count=1, capability=(9, 0)):
    """Give this process `count` GPUs, which share one simulated card. Return that."""
    card = Card(memory, error)

    def open_gpu(name):
        card.opened.append((name, threading.current_thread()))
        return torch.device("cpu")

    for name, replacement in {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": lambda graph, **options: _setting("graph", graph),
        "stream": lambda stream: _setting("stream", stream),
        "current_stream": lambda: _thread.stream,
        "device": card.use,
        "device_count": lambda: count,
        "current_device": lambda: 0,
        "get_device_capability": lambda device: capability,
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(gpus, "open_gpu", open_gpu)
    for module in devices, verification:
        monkeypatch.setattr(module, "gpu_problem", lambda: None)
    monkeypatch.setattr(ring, "_pinned_like", _pinned_like)
    monkeypatch.setattr(runner, "_TIMED_SECONDS", 0)
    return card
