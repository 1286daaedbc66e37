import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import ROOT
from torch import nn
from torch.nn.utils import prune

from pylatent import _cpu, load_model
from pylatent.common.threads import use_one_core
from pylatent.models.inference.prepare import prepare_for_cpu
from pylatent.models.inputs import InputSpec
from pylatent.models.native import INSTRUCTION_SETS, NativeEncoder, native_encoder
from pylatent.models.zoo.burgess import BurgessVAE
from pylatent.models.zoo.world_models import CtallecVAE, WorldModelsVAE

pytestmark = pytest.mark.skipif(not INSTRUCTION_SETS, reason="this CPU has no native encoder")

SHAPES = [
    (WorldModelsVAE, 64, 3),
    (WorldModelsVAE, 1, 1),
    (CtallecVAE, 33, 3),
    (BurgessVAE, 10, 3, 64),
    (BurgessVAE, 16, 1, 64),
    (BurgessVAE, 17, 3, 32),
    (BurgessVAE, 700, 1, 32),
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda s: f"{s[0].__name__}{s[1:]}")


def lively(kind, *sizes):
    """With weights that carry the image to the last layer, where torch's default ones fade it."""
    torch.manual_seed(0)
    model = kind(*sizes)
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight)
    return model.freeze()


def noise(model, count):
    return np.random.default_rng(0).integers(0, 256, (count, *model.input.shape), np.uint8)


def joined(latents):
    return torch.cat([latents["mu"], latents["logvar"]], 1)


def worst_error(encode, model, frames, max_value=255):
    """Of any one frame, against float64."""
    x = torch.from_numpy(frames).permute(0, 3, 1, 2).double() / max_value
    exact = joined(copy.deepcopy(model).double()((x - model.input.mean) / model.input.std))
    return ((joined(encode(frames, max_value)) - exact).norm(dim=1) / exact.norm(dim=1)).max()


@every_shape
@pytest.mark.parametrize("instruction_set", range(len(INSTRUCTION_SETS)), ids=INSTRUCTION_SETS)
def test_latents_match_float64(shape, instruction_set):
    model = lively(*shape)
    assert worst_error(NativeEncoder(model, instruction_set), model, noise(model, 9)) < 1e-5


@pytest.mark.parametrize("kind", [WorldModelsVAE, BurgessVAE])
def test_checkerboards_which_winograd_finds_hardest_match_float64(kind):
    model, (y, x) = lively(kind), np.mgrid[:64, :64]
    boards = [(y // down + x // across) % 2 * 255 for down in (1, 2, 4) for across in (1, 2, 3, 64)]
    frames = np.uint8(boards)[..., None].repeat(3, axis=3)
    assert worst_error(native_encoder(model), model, frames) < 1e-5


def test_trained_weights_match_float64():
    model = load_model(ROOT / "examples/vae")
    with np.load(ROOT / "examples/rollouts/0000.npz") as episode:
        frames = next(array for array in episode.values() if array.ndim == 4)[:32]
    assert worst_error(native_encoder(model), model, frames) < 1e-5


@pytest.mark.parametrize("name", ["VAE_celeba", "VAE_mnist", "btcvae_dsprites"])
def test_published_weights_match_float64(real_data, name):
    model = load_model(real_data / "disvae" / name)
    frames = noise(model, 8)
    frames[:4, :20], frames[:2, :, 12:] = 255, 0
    assert worst_error(native_encoder(model), model, frames) < 1e-5


def test_pixels_are_scaled_as_the_model_states():
    model = lively(BurgessVAE)
    model.input = InputSpec(64, 64, 3, mean=0.5, std=0.25)
    assert worst_error(native_encoder(model), model, noise(model, 2) % 2, max_value=1) < 1e-5


@every_shape
def test_a_frames_bits_depend_on_neither_batch_nor_threads(shape):
    model = lively(*shape)
    encode, frames = native_encoder(model), noise(model, 53)
    whole = joined(encode(frames))
    before = torch.get_num_threads()
    try:
        for threads, step in (1, 1), (2, 1), (3, 2), (1, 7), (3, 53):
            torch.set_num_threads(threads)
            for start in 0, 53 - step:
                part = slice(start, start + step)
                assert torch.equal(joined(encode(frames[part])), whole[part])
    finally:
        torch.set_num_threads(before)


def test_threads_may_share_an_encoder():
    model = lively(BurgessVAE)
    encode, frames = native_encoder(model), noise(model, 120)
    with ThreadPoolExecutor(4, initializer=use_one_core) as pool:
        parts = list(pool.map(encode, np.split(frames, 12)))
    assert torch.equal(torch.cat([joined(part) for part in parts]), joined(encode(frames)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_encodes():
    model = lively(WorldModelsVAE)
    encode, frames = native_encoder(model), noise(model, 4)
    expected = encode(frames)["mu"].numpy()
    if not (child := os.fork()):
        torch.set_num_threads(2)
        os._exit(sum((encode(frames[:n])["mu"].numpy() != expected[:n]).any() for n in (1, 4)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("kind", [WorldModelsVAE, BurgessVAE])
def test_teams_that_outnumber_the_cores_agree(kind, set_threads):
    set_threads(4)
    model = lively(kind)
    encode, frames = native_encoder(model), noise(model, 24)
    with ThreadPoolExecutor(3) as pool:
        alone = [joined(latents) for latents in pool.map(encode, frames[:, None])]
    assert torch.equal(torch.cat(alone), joined(encode(frames)))


@pytest.mark.parametrize("kind", [WorldModelsVAE, BurgessVAE])
def test_any_strides_give_the_same_bits(kind):
    model = lively(kind)
    encode, frames = native_encoder(model), noise(model, 4)
    planar = torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
    wide = np.repeat(frames, 2, axis=2)
    backwards = frames[::-1, ::-1, ::-1, ::-1].copy()
    upside_down = frames[:, ::-1].copy()[:, ::-1]
    for view in planar, wide[:, :, ::2], backwards[::-1, ::-1, ::-1, ::-1], upside_down:
        assert torch.equal(joined(encode(view)), joined(encode(frames)))


def test_no_frames_give_no_latents():
    model = lively(CtallecVAE)
    assert native_encoder(model)(noise(model, 0))["logvar"].shape == (0, 32)


def test_frames_of_another_size_or_type_are_refused():
    encode = native_encoder(lively(BurgessVAE))
    with pytest.raises(ValueError, match=r"expected frames of \(64, 64, 3\)"):
        encode(np.zeros((1, 32, 32, 3), np.uint8))
    with pytest.raises(TypeError, match="uint8"):
        encode(np.zeros((1, 64, 64, 3), np.float32))


@pytest.mark.parametrize("name", ["conv1.weight", "conv3.bias", "lin1.weight", "lin2.bias"])
def test_nan_is_not_lost_in_a_relu(name):
    model = lively(BurgessVAE)
    model.encoder.get_parameter(name).view(-1)[5] = torch.nan
    assert joined(native_encoder(model)(noise(model, 2))).isnan().all()


def test_an_encoder_owns_its_weights_and_its_results_are_fresh():
    model = lively(BurgessVAE)
    encode, frames = native_encoder(model), noise(model, 2)
    first = encode(frames)
    expected = joined(first)
    for weight in model.parameters():
        weight.zero_()
    encode(255 - frames)
    assert torch.equal(joined(first), expected)
    assert torch.equal(joined(encode(frames)), expected)


class Subclass(WorldModelsVAE):
    pass


CHANGES = {
    "subclass": lambda model: setattr(model, "__class__", Subclass),
    "activation": lambda model: model.encoder.__setitem__(1, nn.GELU()),
    "added layer": lambda model: model.encoder.append(nn.Tanh()),
    "padding": lambda model: setattr(model.encoder[6], "padding_mode", "reflect"),
    "no bias": lambda model: setattr(model.mu, "bias", None),
    "hook": lambda model: model.mu.register_forward_hook(lambda *_: None),
    "pre-hook": lambda model: model.register_forward_pre_hook(lambda *_: None),
    "forward": lambda model: setattr(model.logvar, "forward", lambda x: x),
    "method": lambda model: setattr(model.encoder[0], "_conv_forward", lambda *_: None),
    "pruned": lambda model: prune.identity(model.mu, "weight"),
    "float64": lambda model: model.double(),
    "size": lambda model: setattr(model, "input", InputSpec(65, 64, 3)),
    "other size": lambda model: setattr(model, "input", InputSpec(32, 32, 3)),
    "other channels": lambda model: setattr(model, "input", InputSpec(64, 64, 1)),
    "channels": lambda model: model.__init__(channels=4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_left_to_torch(change):
    model = WorldModelsVAE()
    CHANGES[change](model)
    assert native_encoder(model) is None


def test_the_prepared_encoder_is_named_and_says_when_it_is_not_native():
    assert prepare_for_cpu(BurgessVAE())[1:] == (f"native {INSTRUCTION_SETS[0]}", ())
    model = WorldModelsVAE()
    CHANGES["activation"](model)
    _, name, (fallback,) = prepare_for_cpu(model)
    assert name == "fused torch graph"
    assert "subclassed, hooked or given other layers" in fallback


def test_the_digest_sees_every_byte_and_ignores_the_thread_count():
    data = np.zeros(1_500_001, np.uint8)
    spans = [(data.ctypes.data, 300), (0, 0), (data.ctypes.data + 300, len(data) - 300)]
    digests = {_cpu.digest(spans, threads) for threads in (1, 2, 3)}
    places = [*range(600), 131_371, 131_372, len(data) - 1]
    for place in places:
        data[place] = 0x80
        digests.add(_cpu.digest(spans, 1))
        data[place] = 0
    assert len(digests) == 1 + len(places)


def test_the_digest_sees_weights_negated_or_swapped():
    weights = np.random.default_rng(0).standard_normal((4, 1 << 15), np.float32)
    digests = set()
    for edited in weights, -weights, weights[[1, 0, 2, 3]], np.roll(weights, 64), weights[:, ::-1]:
        dense = edited.copy()
        digests.add(_cpu.digest([(dense.ctypes.data, dense.nbytes)], 1))
    assert len(digests) == 5
