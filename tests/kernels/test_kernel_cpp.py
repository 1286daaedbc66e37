"""tests/cpp, built for what Python cannot reach. Each program prints the sets that it ran."""

import os
import platform
import sys

import pytest
from helpers import SANITIZERS, build_cpp_test, find_tool, output_of

from pylatent import _cpu
from pylatent.images.batch import libjpeg_version
from pylatent.kernels.backends.cpu import INSTRUCTION_SETS

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux toolchains")


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    return lambda name: build_cpp_test(name, folder, SANITIZERS)


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    folder, qemu = tmp_path_factory.mktemp("arm"), find_tool("qemu-aarch64")
    options = (
        "-O3 -static -Wall -Wextra -Werror",
        "-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON",  # so the plain threads are tested too
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={find_tool('aarch64-linux-gnu-g++')}",
    )
    return lambda name, *rest: output_of(qemu, build_cpp_test(name, folder, *options), *rest)


def test_no_stray_access_or_undefined_behaviour(sanitized):
    assert tuple(output_of(sanitized("cpu_test"), 5000).split()) == INSTRUCTION_SETS


def test_the_encoder_is_clean_and_right_at_avx512s_width_too(sanitized):
    assert output_of(sanitized("encoder_test")).split() == [*_cpu.encoder_sets(), "wide"]


def test_the_operators_are_clean_and_right_at_avx512s_width_too(sanitized):
    assert output_of(sanitized("conv_test"), 120).split() == [*_cpu.encoder_sets(), "wide"]


def test_the_resize_is_clean_and_the_same_on_every_instruction_set(sanitized):
    sets = output_of(sanitized("resize_test"), 1500).split()
    is_emulated = os.environ.get("PYLATENT_TEST_REQUIRE_TOOLS") or "emulated-avx512" in sets
    assert sets == _cpu.resize_sets() + ["emulated-avx512"] * bool(is_emulated)


@pytest.mark.skipif(not libjpeg_version, reason="needs libjpeg-turbo")
def test_cut_and_mutated_jpegs_cause_no_stray_access(sanitized):
    images_by_status = list(map(int, output_of(sanitized("jpeg_test"), 1500).split()))
    assert sum(images_by_status) == 30_000
    assert min(images_by_status) > 300


def test_neon_resizes_as_plain_loops_do(on_arm):
    assert on_arm("resize_test", 1000).split() == ["neon", "portable"]


def test_neon_gives_the_formulas_bits(on_arm):
    assert on_arm("cpu_test", 2000).split() == ["neon", "portable"]


def test_neon_convolves_as_plain_loops_do(on_arm):
    assert on_arm("conv_test", 80).split() == ["neon"]


def test_neon_encodes_as_plain_loops_do(on_arm):
    assert on_arm("encoder_test").split() == ["neon"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
def test_one_build_runs_on_older_cpus(tmp_path):
    qemu, program = find_tool("qemu-x86_64"), build_cpp_test("cpu_test", tmp_path, "-O3")
    assert output_of(qemu, "-cpu", "Nehalem", program, 300).split() == ["portable"]
    assert output_of(qemu, "-cpu", "Haswell", program, 300).split() == ["avx2", "portable"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
@pytest.mark.parametrize(("cpu", "sets"), [("Nehalem", []), ("Haswell", ["avx2"])])
def test_the_extension_offers_only_encoders_that_the_cpu_runs(cpu, sets):
    script = (
        "import os, sys; sys.path.append(os.path.dirname(sys.argv[1])); import _cpu;"
        "print(_cpu.encoder_sets(), _cpu.digest([(id(int), 8)], 1) != 0)"
    )
    command = find_tool("qemu-x86_64"), "-cpu", cpu, sys.executable, "-S", "-c", script
    assert output_of(*command, _cpu.__file__).strip() == f"{sets} True"
