"""A model as encoder.onnx and decoder.onnx."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..common.tensors import CPU
from ..errors import PylatentError, cause, import_extra
from ..io.atomic import write_atomic
from ..io.files import local_path
from ..kernels import preprocess
from ..kernels.constants import channel_constants
from .base import Function, InputSpec, Latents, Model
from .checkpoints.specs import Folder, json_bytes
from .inference.copies import cpu_copy
from .inference.precision import precision_context
from .loading import load_model
from .names import Name

_OPSET = 18


def export_onnx(
    model: Model | Name, out: Folder, *, uint8: bool = False, max_value: float = 255.0
) -> list[Path]:
    """Write encoder.onnx and, if the model has a decoder, decoder.onnx. Any batch size runs.

    The encoder takes `images` at the model's size: scaled float32 NCHW, as `forward` does, or
    with `uint8` NHWC pixels from 0 to `max_value`, as `encode` does.
    """
    import_extra("onnxscript", "onnx")
    if not 0 < max_value < np.inf or (max_value != 255 and not uint8):
        raise PylatentError(
            f"`max_value={max_value!r}`: must be above 0, and goes with `uint8=True`."
        )
    model = cpu_copy(model if isinstance(model, Model) else load_model(model))
    folder, spec = local_path(out), model.input
    encode, decoding = model.export_functions()
    if model.outputs.recipe():  # a decoder is of use only if its field is kept
        kept = model.outputs.fields or ()
        encode, decoding = model, decoding if decoding and decoding.field in kept else None
    if not decoding and (stale := folder / "decoder.onnx").exists():
        raise PylatentError(f"{stale}: is another model's. Remove it, or choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)

    frames = torch.zeros((2, *spec.shape), dtype=torch.uint8)
    scaled = preprocess(frames, spec.mean, spec.std, max_value)
    first = _from_bytes(encode, spec, max_value) if uint8 else encode
    parts = {"encoder": (_Part(first, model), "images", frames if uint8 else scaled)}
    if decoding:
        with precision_context(CPU):
            latents = encode(scaled)[decoding.field].contiguous()
        parts["decoder"] = _Part(decoding.function, decoding.network), decoding.field, latents
    metadata = json_bytes(model.recipe() | {"input": spec.to_json()}, folder).decode()
    files = {}
    for name, part in parts.items():
        file = folder / f"{name}.onnx"
        try:
            files[file] = _serialized(*part, metadata)
        except Exception as error:  # the exporter passes on whatever the module raises
            raise PylatentError(
                f"{file}: cannot be made ({cause(error.__cause__ or error)}). "
                "The model must be one that torch.export can trace, and under 2 GiB."
            ) from error
    for file, data in files.items():
        write_atomic(file, data)
    return list(files)


class _Part(nn.Module):
    def __init__(self, function: Function, weights: nn.Module) -> None:
        super().__init__()
        self.function, self.weights = function, weights

    def forward(self, x: torch.Tensor) -> Latents:
        return self.function(x)


def _from_bytes(encode: Function, spec: InputSpec, max_value: float) -> Function:
    constants = channel_constants(spec.mean, spec.std, max_value, 0, spec.shape)
    offset, gain, _ = map(torch.tensor, np.frombuffer(constants, np.float32).reshape(3, -1))

    def encode_bytes(frames: torch.Tensor) -> Latents:
        x = frames.float().flip(3) if spec.channel_order == "bgr" else frames.float()
        return encode(((x - offset) * gain).permute(0, 3, 1, 2).contiguous())

    return encode_bytes


def _serialized(part: _Part, input_name: str, example: torch.Tensor, metadata: str) -> bytes:
    # The exporter logs and warns at length about its own internals.
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program: Any = torch.onnx.export(
                part.eval(),
                (example,),
                input_names=[input_name],
                output_names=list(part(example)),
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                verbose=False,
                optimize=False,  # which takes x + 1e-15 for x, so that Sana's VAE gives NaN
            )
            optimizer = import_extra("onnxscript.optimizer", "onnx")
            optimizer.fold_constants(program.model)
            optimizer.remove_unused_nodes(program.model)
    finally:
        logger.setLevel(level)
    graph = program.model_proto
    if not graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise ValueError("its code fixes the batch size")
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # stack traces, with local paths
    graph.metadata_props.add(key="pylatent", value=metadata)
    return bytes(graph.SerializeToString())
