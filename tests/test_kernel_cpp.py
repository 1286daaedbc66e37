"""tests/cpp/cpu_test.cpp, built for what Python cannot reach. It prints the sets that it ran."""

import platform

import pytest
from helpers import SANITIZERS, build_cpp_test, find_tool, output_of

from pylatent.kernels.cpu import INSTRUCTION_SETS

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux toolchains")


def test_no_stray_access_or_undefined_behaviour(tmp_path):
    program = build_cpp_test("cpu_test", tmp_path, SANITIZERS)
    assert tuple(output_of(program, 5000).split()) == INSTRUCTION_SETS


def test_neon_gives_the_formulas_bits(tmp_path):
    program = build_cpp_test(
        "cpu_test",
        tmp_path,
        "-O3 -static -Wall -Wextra -Werror",
        "-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON",  # so the plain threads are tested too
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={find_tool('aarch64-linux-gnu-g++')}",
    )
    assert output_of(find_tool("qemu-aarch64"), program, 2000).split() == ["neon", "portable"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
def test_one_build_runs_on_older_cpus(tmp_path):
    qemu, program = find_tool("qemu-x86_64"), build_cpp_test("cpu_test", tmp_path, "-O3")
    assert output_of(qemu, "-cpu", "Nehalem", program, 300).split() == ["portable"]
    assert output_of(qemu, "-cpu", "Haswell", program, 300).split() == ["avx2", "portable"]
