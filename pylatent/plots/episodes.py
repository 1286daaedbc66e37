"""A store's episodes: strips of the source's frames, above their decoded latents."""

import numpy as np
import torch
from matplotlib.figure import Figure

from ..common.progress import status
from ..datasets import Dataset
from ..datasets.gather import read_frames
from ..errors import PylatentError
from ..images.fit import Fitting
from ..models.base import Autoencoder
from ..store import Store
from .captions import caption, path_caption
from .samples import paired_figure, strips_of
from .stores import first_field, unchanged_input


def episode_figure(
    store: Store, data: Dataset, model: Autoencoder, rows: int, columns: int, seed: int
) -> Figure:
    """Draw frames from the start to the end of some random episodes."""
    if not store.has_episodes:
        raise PylatentError(f"{store.path}: holds images, not episodes. Draw `kind='decoded'`.")
    starts, rule = store.episode_starts, store.manifest["recipe"]["preprocessing"]
    fitting = Fitting(**{x: rule[x] for x in Fitting.__dataclass_fields__ if x in rule})
    strips = strips_of(starts, rows, columns, np.random.default_rng(seed))
    inputs, outputs = list[torch.Tensor](), list[torch.Tensor]()
    with status("Decoding"):
        for number, picks in strips.items():
            source, _ = unchanged_input(store, data, int(picks[0]))
            for frames in read_frames(source, picks - starts[number], fitting):
                inputs += torch.tensor(frames.copy()).permute(0, 3, 1, 2) / data.max_value
            for row in picks.tolist():
                mu = store[first_field(store, "mu")][row]
                outputs.append(model.decode(mu[0] if store.views else mu).detach().float().cpu())
    if fitting.channel_order == "bgr":  # back to the source's colours
        inputs, outputs = [x.flip(0) for x in inputs], [x.flip(0) for x in outputs]
    names = [caption(store.episodes[number]) for number in strips]
    title = f"{path_caption(store.path)}: {len(strips):,} of {len(starts) - 1:,} episodes"
    title += f", camera {caption(store.cameras[0])}" if store.cameras else ""
    return paired_figure(inputs, outputs, list(map(len, strips.values())), names, title)
