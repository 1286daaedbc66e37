"""Small extractions whose right results are plain to see."""

import errno
import fcntl

import torch
from PIL import Image

from pylatent import PylatentError, extract, wrap_module
from pylatent.extraction import pipeline, plan


class Brightness(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor([float(gain)]))

    def forward(self, x):
        return x[:, 0, 0, :1] * 255 * self.gain


class Job:
    """Images of one grey each, whose latent is that grey times the model's gain."""

    def __init__(self, source, out):
        self.source, self.out, self.greys = source, out, {}
        self.models = {gain: wrap_module(Brightness(gain), 4) for gain in (1, 2)}

    def add(self, *names):
        for name in names:
            self.greys[name] = max(self.greys.values(), default=0) + 1
            (self.source / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), (self.greys[name],) * 3).save(self.source / name)

    def run(self, gain=1, **options):
        return extract(self.source, self.models[gain], self.out, **options)

    def expected(self, gain=1):
        return {name: gain * grey for name, grey in self.greys.items()}


def contents(store):
    assert len(set(store.ids)) == len(store)
    return dict(zip(store.ids, store["features"][:, 0].round().tolist(), strict=True))


def without_locks(monkeypatch):
    """Disable locks, and make shards of two rows."""

    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(plan, "UNIT_ROWS", 2)


def fail_after(monkeypatch, shards):
    written, write = [], pipeline.write_unit

    def failing(*arguments):
        if len(written) == shards:
            raise PylatentError("No space left on device")
        written.append(None)
        return write(*arguments)

    monkeypatch.setattr(pipeline, "write_unit", failing)
