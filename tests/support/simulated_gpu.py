"""torch.cuda's streams, events and graphs over CPU tensors, as late as CUDA would allow.

A copy or replay runs only once the host waits for something that depends on it. So code that omits
a wait, or reuses a buffer too early, computes with the wrong data.
"""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pylatent.extraction import gpu, pipeline

_device_is_working = threading.RLock()


class Stream:
    def __init__(self, device):
        self.device, self.queue, self.done = device, [], 0

    def run_until(self, length):
        while self.done < length:
            self.done += 1
            self.queue[self.done - 1]()

    def wait_stream(self, other):
        event = Event()
        event.record(other)
        self.queue.append(event.synchronize)


class Event:
    def __init__(self, blocking=False):
        pass

    def record(self, stream):
        self._stream, self._length = stream, len(stream.queue)

    def synchronize(self):
        with _device_is_working, _disable_current_modes():
            self._stream.run_until(self._length)


class OnStream(TorchDispatchMode):
    """Defers the copies. Other operations only make values for a copy or for the set-up."""

    current = threading.local()

    def __init__(self, stream, defer):
        super().__init__()
        self._stream, self._defer = stream, defer

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if self._defer() and operation is torch.ops.aten.copy_.default:
            self._stream.queue.append(lambda: operation(*arguments))
            return arguments[0]
        return operation(*arguments, **keywords or {})


class Graph(TorchDispatchMode):
    """Replays the recorded operations into the very tensors that they first gave."""

    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if not operation.is_view:
            self._steps.append(lambda: result.copy_(operation(*arguments, **keywords or {})))
        return result

    def replay(self):
        OnStream.current.stream.queue.extend(self._steps)


def simulate(monkeypatch, largest_batch=10**6, error=None):
    """Make extraction on the CPU go through GpuEncoder. Returns the batch sizes that it tried."""
    tried, running = [], threading.Event()
    scale = gpu.GpuEncoder.scale

    def finish_setting_up(stream):
        running.set()

    @contextlib.contextmanager
    def use_stream(stream):
        OnStream.current.stream = stream
        with OnStream(stream, running.is_set):
            yield

    def deferred_scale(encoder, frames, out=None):
        if out is not None:
            OnStream.current.stream.queue.append(lambda: scale(encoder, frames, out))
            return out
        tried.append(len(frames))
        if len(frames) > largest_batch:
            raise error or torch.OutOfMemoryError("CUDA out of memory.")
        return scale(encoder, frames)

    for name, replacement in {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": lambda graph, **options: graph,
        "stream": use_stream,
        "device": lambda device: contextlib.nullcontext(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(Stream, "synchronize", finish_setting_up, raising=False)
    monkeypatch.setattr(gpu, "_pinned_like", torch.empty_like)
    monkeypatch.setattr(gpu.GpuEncoder, "scale", deferred_scale)
    monkeypatch.setitem(pipeline.ENCODERS, "cpu", gpu.GpuEncoder)
    return tried
