"""The general runtimes. Their graphs start at the bytes, so that they can fuse the scaling."""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import torch

from pylatent.images.fit import Frames
from pylatent.models import Model

from .contest import COMPILED, EAGER, OPENVINO, ORT, not_installed
from .threads import Setting, in_batches, in_torch_batches

# From frames to the latents of each batch. Both are arrays or tensors.
Run = Callable[[Any], Sequence[Sequence[Any]]]


class FromBytes(torch.nn.Module):
    """The model on uint8 NHWC, channels_last, with the pixels' gain in its first weights."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        network = copy.deepcopy(model).freeze().double()
        first = next(x for x in network.modules() if isinstance(x, torch.nn.Conv2d)).weight
        first.div_(255 * first.new_tensor(model.input.std).view(-1, 1, 1))
        offset = 255 * first.new_tensor(model.input.mean).view(-1, 1, 1)
        self.network = network.to(dtype).to(memory_format=torch.channels_last)
        self.offset, self.centred = torch.nn.Buffer(offset.to(dtype)), bool(offset.any())

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x = frames.permute(0, 3, 1, 2).to(self.offset.dtype)
        return tuple(self.network(x.sub_(self.offset) if self.centred else x).values())

    def run(self, setting: Setting, compiled: Callable[..., Any] | None = None) -> Run:
        forward = compiled or self.forward

        @torch.inference_mode()
        def step(frames: Frames) -> tuple[torch.Tensor, ...]:
            return forward(torch.as_tensor(frames))

        return in_torch_batches(step, setting)


@cache
def _openvino_core() -> Any:
    """Return the one Core. Each sets a signal stack, so freeing two out of order can crash."""
    import openvino

    return openvino.Core()


class Runtimes:
    """Makes each runtime's form of one model, at one precision. torch's run on its device."""

    def __init__(self, model: Model, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.dtype, self.device = model, dtype, model.device
        self.network = FromBytes(model, dtype)
        self.makers: dict[str, Callable[[Setting], Run]] = {
            EAGER: self.network.run,
            COMPILED: self.compiled,
            ORT: self.onnx_runtime,
            OPENVINO: self.openvino,
        }
        self.absent = not_installed(self.makers)
        self.absent |= {
            x: why for x in self.makers if x not in self.absent and (why := self._why_absent(x))
        }
        self._compiled: dict[int, Callable[..., Any]] = {}

    def _why_absent(self, peer: str) -> str | None:
        if peer == ORT and self.dtype != torch.float32:
            return "its CPU convolutions have no bfloat16"
        if peer == OPENVINO and self.dtype != torch.float32:
            kinds = _openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            return None if "BF16" in kinds else "it has no bfloat16 for this CPU"
        return None

    def compiled(self, setting: Setting) -> Run:
        """Compile frozen, for one batch size. With no guards, that serves any thread count."""
        if setting.batch not in self._compiled:
            # Code of its own, or the unguarded graph of another batch size would be reused.
            def forward(frames: torch.Tensor) -> Any:
                return self.network(frames)

            forward.__code__ = forward.__code__.replace()
            options: dict[str, Any] = {
                "cpp.dynamic_threads": True,
                "guard_filter_fn": torch.compiler.skip_all_guards_unsafe,
            }
            function = torch.compile(forward, fullgraph=True, dynamic=False, options=options)
            with torch._inductor.config.patch(freezing=True), torch.inference_mode():
                function(self._blank(setting.batch))
            self._compiled[setting.batch] = function
        return self.network.run(setting, self._compiled[setting.batch])

    def session(self, threads: int, batch: int | None = None) -> Callable[[Frames], list[Any]]:
        """Open an ONNX Runtime session, for one batch size or for any. Threads may share it."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        if batch:
            options.add_free_dimension_override_by_name("batch", batch)
        session = onnxruntime.InferenceSession(self._onnx, options, ["CPUExecutionProvider"])
        return lambda frames: session.run(None, {"frames": frames})

    def onnx_runtime(self, setting: Setting) -> Run:
        return in_batches(self.session(setting.threads, setting.batch), setting)

    def openvino(self, setting: Setting) -> Run:
        import openvino

        core = _openvino_core()
        graph = core.read_model(self._onnx)
        graph.reshape([setting.batch, *self.model.input.shape])
        options = {
            # Left alone, it takes bfloat16 wherever the CPU has that.
            "INFERENCE_PRECISION_HINT": "f32" if self.dtype == torch.float32 else "bf16",
            "PERFORMANCE_HINT": "THROUGHPUT" if setting.workers > 1 else "LATENCY",
            "NUM_STREAMS": str(setting.workers),
            "INFERENCE_NUM_THREADS": setting.workers * setting.threads,
        }
        compiled = core.compile_model(graph, "CPU", options)
        if setting.workers == 1:
            request = compiled.create_infer_request()
            return in_batches(lambda x: request.infer(x, share_inputs=True).to_tuple(), setting)
        # Two requests a stream, so that none waits for Python.
        queue = openvino.AsyncInferQueue(compiled, 2 * setting.workers)
        queue.set_callback(lambda done, out: out.extend(x.data.copy() for x in done.output_tensors))

        def run(frames: Frames) -> list[list[Any]]:
            outputs: list[list[Any]] = []
            for batch in setting.split(frames):
                outputs.append([])
                queue.start_async(batch, outputs[-1], share_inputs=True)
            queue.wait_all()
            return outputs

        return run

    @cached_property
    def _onnx(self) -> bytes:
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                FromBytes(self.model, torch.float32),
                (self._blank(2),),
                file,  # type: ignore[arg-type]
                input_names=["frames"],
                dynamic_axes={"frames": {0: "batch"}},
                dynamo=False,
            )
        return file.getvalue()

    def _blank(self, batch: int) -> torch.Tensor:
        return torch.zeros(batch, *self.model.input.shape, dtype=torch.uint8, device=self.device)
