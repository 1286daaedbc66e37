"""The models and frames that are measured."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import pylatent
from pylatent.images.fit import Frames
from pylatent.models import FCN5, Model, TaskonomyEncoder
from pylatent.models.zoo.burgess import BurgessVAE
from pylatent.models.zoo.world_models import WorldModelsVAE

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/rollouts"


class Subject(NamedTuple):
    """A model to measure, and how much work each timed call gives it."""

    network: Callable[[], Model]
    batch_sizes: tuple[int, ...]  # for the peers to choose from
    frames_per_core: int  # in each timed call; the batch sizes divide it
    slow: bool = False  # runs fewer rounds

    def model(self) -> Model:
        """Build it with random weights, large enough that the latents depend on the pixels."""
        torch.manual_seed(0)
        model = self.network().freeze()
        for weight in model.parameters():
            if weight.ndim > 1:
                torch.nn.init.kaiming_normal_(weight)
        return model


VAES = "World Models", "Burgess"
SUBJECTS = {
    "World Models": Subject(WorldModelsVAE, (8, 32, 128), 384),
    "Burgess": Subject(BurgessVAE, (8, 32, 128), 384),
    "FCN5": Subject(FCN5, (1, 4), 16),
    "Taskonomy": Subject(TaskonomyEncoder, (1, 4), 4, slow=True),
}


def example_frames(count: int, model: Model | None = None) -> Frames:
    """Return CarRacing frames, repeated to that count, at the model's size."""
    frames = pylatent.open_dataset(EXAMPLES)[:count]
    fitted = model.input.fitting.apply(frames) if model else frames
    return fitted[np.arange(count) % len(fitted)]
