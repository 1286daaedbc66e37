import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import pylatent

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
REFERENCE = ROOT / "tests/reference"


def random_images(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integers = torch.int32 if actual.dtype == torch.float32 else torch.int16
    assert torch.equal(actual.view(integers), expected.view(integers))


def assert_same_array(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def relative_error(actual, expected):
    actual, expected = (np.asarray(torch.as_tensor(x), np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def example_latents(frames):
    """examples/vae in float64, with none of pylatent's code."""
    state = {k: v.double() for k, v in torch.load(EXAMPLES / "vae/model.pt").items()}

    def weights(layer):
        return state[f"encoder.{layer}.weight"], state[f"encoder.{layer}.bias"]

    x = torch.tensor(np.ascontiguousarray(frames)).permute(0, 3, 1, 2).double() / 255
    for layer in "conv1", "conv2", "conv3", "conv_64":
        x = functional.conv2d(x, *weights(layer), stride=2, padding=1).relu()
    x = x.flatten(1)
    for layer in "lin1", "lin2":
        x = functional.linear(x, *weights(layer)).relu()
    mu, logvar = functional.linear(x, *weights("mu_logvar_gen")).unflatten(1, (-1, 2)).unbind(2)
    return {"mu": mu.numpy(), "logvar": logvar.numpy()}


def pixel_model():
    """Its features are a 4x4 image's pixels, so a store shows which image each row is of."""
    return pylatent.wrap_module(torch.nn.Flatten(), 4)


def stored_images(store):
    """The images in a store of `pixel_model`, by id."""
    pixels = (store["features"][:] * 255).round().astype(np.uint8).reshape(-1, 3, 4, 4)
    assert len(set(store.ids)) == len(store)
    return dict(zip(store.ids, pixels.transpose(0, 2, 3, 1).tolist(), strict=True))


def frames_encoded(store):
    return store.manifest["runs"][-1]["frames_encoded"]


def counts(ignored):
    return {reason: entry["count"] for reason, entry in ignored.items()}


def write_episode(file, length, seed=0, layout="zhoubin", size=64, **extra):
    """Write a rollout as that project does, and return its arrays, frames first."""
    rng = np.random.default_rng(seed)
    frames = random_images(length, 8, 8, 3, seed=seed).repeat(size // 8, 1).repeat(size // 8, 2)
    arrays = {
        "zhoubin": {
            "sx": frames,
            "ax": rng.integers(0, 3, length, np.uint8),
            "rx": rng.integers(0, 2, length, np.uint8),
            "dx": rng.integers(0, 2, length, np.uint8),
        },
        "ctallec": {
            "observations": frames,
            "rewards": rng.random(length),
            "actions": rng.random((1001, 3)),
            "terminals": rng.random(length) < 0.5,
        },
        "hardmaru": {"obs": frames, "action": rng.random((length, 3)).astype(np.float16)},
    }[layout] | extra
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as opened:
        (np.savez if layout == "ctallec" else np.savez_compressed)(opened, **arrays)
    return arrays


def assert_store_holds(store, episodes):
    """`episodes` maps each path, in the order wanted, to its arrays, frames first."""
    frames = {path: next(iter(arrays.values())) for path, arrays in episodes.items()}
    assert list(store.episodes) == list(episodes)
    assert list(store.ids) == [f"{path}:{t}" for path in frames for t in range(len(frames[path]))]
    for field, expected in example_latents(np.concatenate(list(frames.values()))).items():
        np.testing.assert_allclose(store[field][:], expected, atol=2e-4, rtol=1e-4)
    for number, arrays in enumerate(episodes.values()):
        _, *names = arrays
        side_arrays = store.episode(number).side_arrays
        assert sorted(side_arrays) == sorted(names)
        for name in names:
            assert_same_array(side_arrays[name], arrays[name])


def flip_byte(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 0xFF
    file.write_bytes(data)


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(code, *arguments, **options):
    return output_of(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def find_tool(name):
    """Skips the test if the program is absent, except in CI."""
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        absent = pytest.fail if os.environ.get("PYLATENT_TEST_REQUIRE_TOOLS") else pytest.skip
        absent(f"{name} is not installed")
    return path


SANITIZERS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"


def build_cpp_test(name, folder, flags, *options):
    cmake = find_tool("cmake")
    output_of(
        *(cmake, "-S", ROOT / "tests/cpp", "-B", folder, "-GNinja"),
        *(f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}", f"-DCMAKE_CXX_FLAGS={flags}", *options),
    )
    output_of(cmake, "--build", folder, "--target", name)
    return folder / name


def torch_settings():
    backends = torch.backends
    return {
        ("cpu", "conv"): backends.mkldnn.conv.fp32_precision,
        ("cpu", "matmul"): backends.mkldnn.matmul.fp32_precision,
        ("cuda", "conv"): backends.cudnn.conv.fp32_precision,
        ("cuda", "matmul"): backends.cuda.matmul.fp32_precision,
        "benchmark": backends.cudnn.benchmark,
        "threads": torch.get_num_threads(),
        "grad": torch.is_grad_enabled(),
    }


def write_episodes(folder, lengths, layout="zhoubin"):
    return {
        f"{n}.npz": write_episode(folder / f"{n}.npz", length, n, layout)
        for n, length in enumerate(lengths)
    }


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found
