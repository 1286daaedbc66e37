"""The CUDA kernel without a GPU: its code run on the host, and what nvcc makes of it."""

import ctypes
import os
import re
import sys

import pytest
import torch
from cases import check_random_cases
from helpers import (
    EXAMPLES,
    ROOT,
    SANITIZERS,
    build_cpp_test,
    find_tool,
    output_of,
    run,
    run_python,
)

from pylatent import preprocess
from pylatent.kernels.backends import BACKENDS, cuda
from pylatent.kernels.call import native_call

# Three output types, each for 1 to 4 channels wide and narrow, and channels_last for 2 to 4.
KERNELS, WIDE_KERNELS = 33, 21


def shared_library(source, file):
    flags = ("-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC")
    output_of(find_tool("g++"), *flags, f"-I{ROOT / 'csrc'}", source, "-o", file)
    return file


def test_every_kernels_whole_grid_is_right_under_the_sanitizers(tmp_path):
    program = build_cpp_test("cuda_body_test", tmp_path, SANITIZERS)
    assert int(output_of(program, 10_000)) == KERNELS


def test_python_describes_a_call_as_the_library_expects(tmp_path, monkeypatch):
    host = ctypes.CDLL(shared_library(ROOT / "tests/cpp/cuda_on_host.cpp", tmp_path / "host.so"))

    def run_on_host(call, out):
        host.preprocess(ctypes.byref(cuda.CallStruct(*native_call(call, out))))

    monkeypatch.setitem(BACKENDS, "host", run_on_host)
    check_random_cases("host", "cpu", range(500))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvcc_spills_nothing_and_stores_16_bytes_at_once(tmp_path, architecture):
    compiled = run(
        *(find_tool("nvcc"), "-std=c++17", "-O3", f"-arch={architecture}", f"-I{ROOT / 'csrc'}"),
        *("-cubin", "--keep", "-Xptxas=-v", "--Werror=all-warnings"),
        ROOT / "csrc/preprocess/cuda/library.cu",
        cwd=tmp_path,
    )
    assert compiled.returncode == 0, compiled.stderr
    report = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", compiled.stderr
    )
    assert report == [("0", "0", "0")] * KERNELS

    _, *kernels = (tmp_path / "library.ptx").read_text().split(".entry ")
    # The mangled name holds the body's number of lanes.
    wide = [ptx for ptx in kernels if re.search(r"Li(\d)ELi\dE", ptx)[1] != "1"]
    assert len(wide) == WIDE_KERNELS
    for ptx in wide:
        assert re.fullmatch(
            r"(st\.global\.v4\.[ubf]32)+", "".join(re.findall(r"st\.global\S*", ptx))
        )
        assert re.search(r"ld\.global\S*\.[ub]32", ptx)
        assert not re.search(r"fma\.|\.ftz", ptx)  # either would change the bits


def test_the_installed_library_has_code_for_every_architecture_from_75_on():
    known = re.findall(r"sm_(\d+)", output_of(find_tool("nvcc"), "--list-gpu-code"))
    wanted = {number for number in known if int(number) >= 75}
    cuobjdump = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    listed = output_of(cuobjdump, "--list-elf", "--list-ptx", cuda.LIBRARY)
    assert set(re.findall(r"sm_(\d+)\.cubin", listed)) == wanted
    assert re.findall(r"sm_(\d+)\.ptx", listed) == [max(wanted, key=int)]


def test_an_old_driver_is_named_and_the_cpu_still_works(tmp_path):
    find_tool("nvcc")
    (tmp_path / "driver.cpp").write_text("""
        extern "C" int cuDriverGetVersion(int* version) { *version = 10020; return 0; }
        extern "C" int cuInit(unsigned) { return 0; }
    """)
    shared_library(tmp_path / "driver.cpp", tmp_path / "libcuda.so.1")
    options = {"env": os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}}
    printed = output_of(sys.executable, "-m", "pylatent", "info", **options)
    assert re.search(r"cuda +no: the driver supports CUDA 10\.2, but the kernel was built", printed)
    assert re.search(r"cpu +works", printed)
    command = (
        "extract",
        EXAMPLES / "rollouts",
        "--model",
        EXAMPLES / "vae",
        "--out",
        tmp_path / "out",
    )
    assert "On cpu in fp32" in output_of(sys.executable, "-m", "pylatent", *command, **options)


def test_cpu_tensors_are_refused():
    with pytest.raises(RuntimeError, match="needs images on a GPU, not on cpu"):
        preprocess(torch.zeros(1, 4, 4, 3, dtype=torch.uint8), backend="cuda")


def test_importing_pylatent_starts_neither_cuda_nor_triton():
    code = """
        import sys, torch, pylatent
        print(torch.cuda.is_initialized(), "triton" in sys.modules, "torch._dynamo" in sys.modules)
    """
    assert run_python(code).split() == ["False"] * 3
