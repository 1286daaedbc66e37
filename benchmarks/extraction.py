"""A whole extraction, from compressed episodes to files on disk, against two scripts."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import pylatent
from pylatent.models import VAE

from .timing import Timing, race


def research_script(source: Path, model: VAE, out: Path) -> None:
    """As the World Models ports do it: the whole VAE, with autograd, on a whole episode."""
    for file in sorted(source.glob("*.npz")):
        latents = model(torch.from_numpy(np.load(file)["sx"]).permute(0, 3, 1, 2).float() / 255)
        model.decode(latents["mu"])
        np.savez_compressed(out / file.name, *(x.detach().numpy() for x in latents.values()))


@torch.inference_mode()
def careful_torch(source: Path, model: VAE, out: Path, batch_size: int) -> None:
    """The encoder alone, channels_last, in batches."""
    for file in sorted(source.glob("*.npz")):
        batches = torch.from_numpy(np.load(file)["sx"]).permute(0, 3, 1, 2).split(batch_size)
        latents = [model(frames.float().div_(255)).values() for frames in batches]
        np.savez(out / file.name, *(torch.cat(x).numpy() for x in zip(*latents, strict=True)))


def whole_extraction(source: Path, model: VAE, rounds: int) -> dict[str, Timing]:
    """`source` is a flat folder in zhoubin's layout. Start-up is not timed."""
    model = model.to(memory_format=torch.channels_last)
    scripts: dict[str, Callable[[Path, VAE, Path], object]] = {
        "research script": research_script,
        **{f"careful torch: {n}": partial(careful_torch, batch_size=n) for n in (64, 128)},
    }
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        ours = partial(pylatent.extract, source, model, out / "store", overwrite=True, quiet=True)
        first = ours().episode(0)
        for script in scripts.values():
            script(source, model, out)
            np.testing.assert_allclose(np.load(out / first.path)["arr_0"], first["mu"], atol=1e-4)
        peers = {name: partial(script, source, model, out) for name, script in scripts.items()}
        return race({"pylatent": ours, **peers}, rounds)
