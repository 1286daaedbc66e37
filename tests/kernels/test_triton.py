"""The Triton kernel without a GPU: values from its interpreter, code from its compiler."""

import os
import re
import subprocess

import pytest
import torch
from cases import DTYPES
from helpers import ROOT, run_python
from torch._subclasses import FakeTensorMode

from pylatent import Preprocess, preprocess

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from pylatent.kernels.backends import triton_backend  # noqa: E402
from pylatent.kernels.checks import checked_call  # noqa: E402
from pylatent.kernels.memory import new_result  # noqa: E402

TYPE_NAMES = {
    **{torch.uint8: "u8", torch.bool: "u1", torch.int64: "i64"},
    **{torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"},
}


def test_the_interpreter_gives_the_documented_bits():
    code = """
        from cases import *
        check_random_cases("triton", "cpu", range(150))
        check_extremes("triton", "cpu")
        for dtype in DTYPES:
            check_rounding("triton", "cpu", dtype)
        print("done")
    """
    # A process that interprets cannot compile.
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    assert run_python(code, cwd=ROOT / "tests/support", env=environment) == "done\n"


def test_cpu_tensors_are_refused_outside_the_interpreter():
    with pytest.raises(RuntimeError, match=r"needs images on a GPU.*TRITON_INTERPRET"):
        preprocess(torch.zeros(1, 4, 4, 3, dtype=torch.uint8), backend="triton")


def test_tracers_get_the_triton_operator_for_gpu_tensors():
    with FakeTensorMode():
        images = torch.zeros(2, 8, 8, 3, dtype=torch.uint8, device="cuda")
    transform = Preprocess(0.5, 0.2, cutout=4, backend="triton")
    program = torch.export.export(transform, (images,), strict=True)
    ours = [str(node.target) for node in program.graph.nodes if "pylatent" in str(node.target)]
    assert ours == [f"pylatent.{name}.default" for name in ("draw", "upload", "preprocess_triton")]


def compile_launches(images, dtype, channels_last, augmented, capability):
    """With the hints of Triton's launcher: ones are constants, multiples of 16 are marked."""
    count, kernel = len(images), triton_backend.preprocess_kernel
    augmentation = [torch.zeros(count, *width, dtype=int) for width in ([4], [2], [])]
    geometry = augmentation if augmented else [None] * 3
    call = checked_call(images, (0.5, 0.2, 255.0, 0), geometry, channels_last)
    out = new_result(images, dtype, images.device, channels_last)
    for _, arguments in triton_backend.launches(call, out):
        signature, constants, hints = {}, {}, {}
        for position, name in enumerate(kernel.arg_names):
            value = arguments[name]
            if torch.is_tensor(value):
                signature[name], value = f"*{TYPE_NAMES[value.dtype]}", value.data_ptr()
            elif isinstance(value, float):
                signature[name], value = "fp32", 1
            elif name.isupper() or value == 1:
                signature[name], constants[name], value = "constexpr", value, 1
            else:
                signature[name] = "i32" if value < 2**31 else "i64"
            if value % 16 == 0:
                hints[position,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, signature, constants, hints)
        yield triton.compile(source, target=GPUTarget("cuda", capability, 32))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("images", "channels_last", "augmented"),
    [
        (zeros(2, 64, 64, 3), False, True),
        (zeros(2, 64, 64, 3), True, False),
        (zeros(2, 3, 40, 40).permute(0, 2, 3, 1), False, False),
        (zeros(2, 24, 24, 4), True, True),
    ],
    ids=["packed", "channels_last", "planar", "four channels"],
)
def test_fast_paths_compile_to_wide_accesses_with_no_spills(
    tmp_path, images, channels_last, augmented, dtype, capability
):
    (kernel,) = compile_launches(images, dtype, channels_last, augmented, capability)
    ptx = kernel.asm["ptx"]
    assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}
    assert re.search(r"ld\.global(\.v\d)?\.b32", ptx)
    assert not re.search(r"fma\.|\.ftz", ptx)  # either would change the bits
    assert kernel.metadata.shared == 0
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"],
        text=True,
    )
    assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 5, 7, 9), (1, 1, 4, 2)])
def test_odd_shapes_compile(shape, channels_last, capability):
    kernels = list(compile_launches(zeros(*shape), torch.float32, channels_last, True, capability))
    assert [f".target sm_{capability}" in k.asm["ptx"] for k in kernels] == [True] * -(
        -shape[3] // 4
    )
