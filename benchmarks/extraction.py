"""A whole extraction, from compressed episodes to files on disk, against two scripts."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import pylatent
from pylatent.models import VAE

from .timing import Timing, race


def research_script(source: Path, model: VAE, out: Path) -> None:
    """As the World Models ports do it: the whole VAE, with autograd, on a whole float32 episode."""
    for file in sorted(source.glob("*.npz")):
        frames = torch.from_numpy(np.load(file)["sx"]).permute(0, 3, 1, 2).float() / 255
        latents = model(frames.to(model.device))
        model.decode(latents["mu"])
        np.savez_compressed(out / file.name, *(x.numpy(force=True) for x in latents.values()))


@torch.inference_mode()
def careful_torch(source: Path, model: VAE, out: Path, batch_size: int) -> None:
    """The encoder alone, channels_last, in batches that cross the bus as bytes."""
    for file in sorted(source.glob("*.npz")):
        frames = torch.from_numpy(np.load(file)["sx"]).to(model.device).permute(0, 3, 1, 2)
        latents = [model(batch.float().div_(255)).values() for batch in frames.split(batch_size)]
        np.savez(out / file.name, *(torch.cat(x).cpu().numpy() for x in zip(*latents, strict=True)))


def whole_extraction(
    source: Path,
    model: VAE,
    rounds: int,
    batch_sizes: Sequence[int] = (64, 128),
    lower_precisions: Sequence[str] = (),
) -> dict[str, Timing]:
    """On the model's device. `source` is a flat folder in zhoubin's layout."""
    model = model.to(memory_format=torch.channels_last)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        ours = partial(
            pylatent.extract,
            source,
            model,
            out / "store",
            devices=model.device,
            overwrite=True,
            quiet=True,
        )
        peers: dict[str, Callable[[], object]] = {
            "research script": partial(research_script, source, model, out),
            **{
                f"careful torch: {n}": partial(careful_torch, source, model, out, n)
                for n in batch_sizes
            },
        }
        first = ours().episode(0)
        # On a GPU the peers keep torch's default, which is TF32 convolutions.
        tolerance = 1e-5 if model.device.type == "cpu" else 5e-4
        for peer in peers.values():
            peer()
            np.testing.assert_allclose(
                np.load(out / first.path)["arr_0"], first["mu"], atol=tolerance
            )
        lower = {f"pylatent, {name}": partial(ours, precision=name) for name in lower_precisions}
        return race({"pylatent": ours, **lower, **peers}, rounds, warm_up=False)
