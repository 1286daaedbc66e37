"""taskonomy:TASK[,TASK]: one task's encoder, or several on one input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ....common.tensors import CPU, Images, as_tensor
from ....io.remote import AnyPath
from ...base import Decoding, Floats, Function, InputSpec, Latents, Model
from ...checkpoints.detect import model_from
from ...checkpoints.read import Checkpoint
from ...inference.copies import shallow_copy
from .decoder import CHANNELS
from .encoder import INPUT, MidLevelEncoder, TaskonomyEncoder
from .fcn5 import FCN5
from .weights import Weights, files_in, locate, parse_tasks, task_file


def load_tasks(name: str, weights: Weights | None) -> Model:
    """Load the encoders of comma-separated tasks, from a folder, a base URL or their publisher."""
    tasks, source = parse_tasks(name), locate(weights)
    encoders = {task: _task_encoder(task, source) for task in tasks}
    return encoders[tasks[0]] if len(tasks) == 1 else TaskonomyEncoders(encoders)


def _task_encoder(task: str, source: str | AnyPath) -> MidLevelEncoder:
    file = task_file(task, "encoder", source)
    model: MidLevelEncoder = model_from(Checkpoint(file), [FCN5, TaskonomyEncoder], CPU)
    if not isinstance(source, str):
        model.notes += tuple(
            f"taskonomy:{task}: {file.name} was loaded, not {other.name} beside it. "
            f"For that one, name {other} as the model."
            for other in files_in(source, task, "encoder")
            if other != file
        )
    model.use_task_decoder(task, source)
    return model


class TaskonomyEncoders(Model):
    """Several tasks on one input, with their features joined on the channel axis."""

    architecture = "taskonomy-tasks"
    option_names = ("group_norm",)

    def __init__(self, encoders: Mapping[str, MidLevelEncoder]) -> None:
        super().__init__()
        self.input = INPUT
        self.encoders = nn.ModuleDict(encoders)
        self.notes = tuple(note for encoder in encoders.values() for note in encoder.notes)
        self.cpu_batch_pixels = min(encoder.cpu_batch_pixels for encoder in encoders.values())
        self.gpu_batch_pixels = min(encoder.gpu_batch_pixels for encoder in encoders.values())

    def _by_task(self) -> dict[str, Any]:
        """Return shallow copies of the encoders, under this model's rule for input."""
        twins = {task: shallow_copy(encoder) for task, encoder in self.encoders.items()}
        for twin in twins.values():
            vars(twin)["input"] = self.input
        return twins

    @property
    def group_norm(self) -> bool:
        """Whether every encoder applies its final GroupNorm."""
        return all(encoder.group_norm for encoder in self.encoders.values())

    @group_norm.setter
    def group_norm(self, value: bool) -> None:
        """Turn every encoder's final GroupNorm on or off."""
        encoders = self._by_task()  # copies, because a `fitted` twin shares the present ones
        for encoder in encoders.values():
            encoder.group_norm = value
        self.encoders = nn.ModuleDict(encoders).train(self.training)

    def forward(self, x: torch.Tensor) -> Latents:
        """Return the tasks' `features`, in order."""
        return _joined([encoder(x) for encoder in self.encoders.values()])

    def size_problem(self, spec: InputSpec) -> str | None:
        """Refuse what any of the encoders does."""
        problems = (encoder.size_problem(spec) for encoder in self._by_task().values())
        return next(filter(None, problems), None)

    def latent_bounds(self, field: str) -> tuple[float, float]:
        """Return the widest of the encoders' bounds."""
        bounds = [encoder.latent_bounds(field) for encoder in self._by_task().values()]
        return min(low for low, _ in bounds), max(high for _, high in bounds)

    def recipe(self) -> dict[str, Any]:
        """Add the tasks."""
        return super().recipe() | {"tasks": list(self.encoders)}

    def export_functions(self) -> tuple[Function, Decoding | None]:
        """Join the encoders' functions. The decoder, if all have one, gives an output by task."""
        parts = [encoder.export_functions() for encoder in self._by_task().values()]
        functions, decodings = zip(*parts, strict=True)
        if not all(decodings):
            return self.__call__, None

        def decode(z: torch.Tensor) -> Latents:
            each = zip(self.encoders, decodings, z.split(CHANNELS, 1), strict=True)
            return {task: decoding.function(part)["output"] for task, decoding, part in each}

        decoders = nn.ModuleList(decoding.network for decoding in decodings)
        joined = Decoding("unnormalized", decode, decoders)
        return lambda x: _joined([function(x) for function in functions]), joined

    def decode(self, features: Floats) -> dict[str, torch.Tensor]:
        """Return each task's output, from the joined un-normalised features."""
        parts = as_tensor(features).chunk(len(self.encoders), -3)
        pairs = zip(self._by_task().items(), parts, strict=True)
        return {task: encoder.decode(part) for (task, encoder), part in pairs}

    def reconstruct(self, images: Images, *, max_value: float = 255.0) -> dict[str, torch.Tensor]:
        """Return each task's output for the images."""
        pairs = self._by_task().items()
        return {task: encoder.reconstruct(images, max_value=max_value) for task, encoder in pairs}


def _joined(each: list[Latents]) -> Latents:
    return {name: torch.cat([latents[name] for latents in each], 1) for name in each[0]}
