"""What a model's name chooses, and the names that are refused."""

import copy
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import EXAMPLES, example_latents, random_images, relative_error
from torch.optim.swa_utils import AveragedModel

import pylatent
from pylatent import PylatentError, load_model
from pylatent.models import BurgessVAE, is_model
from pylatent.models.inference import cache
from pylatent.models.native import native_encoder

FRAMES = random_images(3, 64, 64, 3)
EXAMPLE = torch.load(EXAMPLES / "vae/model.pt")
OTHER = {key: value / 2 for key, value in EXAMPLE.items()}


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_holds(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.fixture
def file(tmp_path):
    torch.save({"model": OTHER, "model_ema": EXAMPLE}, tmp_path / "last.pth")
    return tmp_path / "last.pth"


@pytest.mark.parametrize(
    ("saved", "taken", "other"),
    [
        ({"model_ema": EXAMPLE, "model": OTHER}, "model", "model_ema"),
        ({"model": EXAMPLE, "state_dict": prefixed("vae.", OTHER)}, "state_dict.vae", "model"),
        ({"model": OTHER, "ema": {"module": EXAMPLE, "updates": 9}}, "model", "ema"),
        ({"module": OTHER, "ema": prefixed("module.", EXAMPLE)}, "module", "ema"),
        (OTHER | {"ema": EXAMPLE}, "the unnamed one", "ema"),
    ],
)
def test_a_pick_among_networks_is_stated_and_the_other_can_be_named(
    tmp_path, caplog, saved, taken, other
):
    torch.save(saved, file := tmp_path / "model.pt")
    model = load_model(file)
    assert_holds(model, OTHER)
    assert model.notes == (
        f"{file}: holds several networks, and {taken} was loaded. "
        f"For another, name {file}#{other}.",
    )
    for name in file, tmp_path:
        assert is_model(f"{name}#{other}")
        assert_holds(load_model(f"{name}#{other}"), EXAMPLE)
    assert caplog.record_tuples == [("pylatent.notes", 30, model.notes[0])]


def test_networks_of_no_usual_name_must_be_chosen_from(tmp_path):
    saved = {"state_dict": prefixed("vae.", OTHER) | prefixed("ema.module.", EXAMPLE)}
    torch.save(saved, file := tmp_path / "last.ckpt")
    for name in file, f"{file}#best":
        with pytest.raises(PylatentError, match=r"#state_dict\.ema or .*#state_dict\.vae\.$"):
            load_model(name)
    assert_holds(load_model(f"{file}#state_dict.ema"), EXAMPLE)


def test_a_file_whose_name_has_the_sign_is_that_file(file):
    torch.save(OTHER, f"{file}#model_ema")
    assert_holds(load_model(f"{file}#model_ema"), OTHER)


@pytest.mark.parametrize("given", [str, load_model])
def test_a_store_remembers_the_choice(tmp_path, monkeypatch, file, given):
    np.save(tmp_path / "frames.npy", FRAMES)
    monkeypatch.chdir(tmp_path)
    store = pylatent.extract("frames.npy", given("last.pth#model_ema"), "out", quiet=True)
    assert relative_error(store["mu"][:], example_latents(FRAMES)["mu"]) < 1e-5
    monkeypatch.chdir(tmp_path / "out")
    assert pylatent.verify(".")[-1].startswith("Sample: 3 rows")


def test_notes_follow_copies_and_cost_no_fast_path(file):
    model, named = load_model(file), load_model(f"{file}#model")
    twins = model.fitted(fit="crop"), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert len(model.notes) == 1
    assert all(twin.notes == model.notes for twin in twins)
    assert model.recipe() == named.recipe()
    assert bool(native_encoder(model)) == bool(native_encoder(BurgessVAE()))
    model.encode(FRAMES)
    prepared = cache._encoders[model][True]
    model.encode(FRAMES)
    assert cache._encoders[model][True] is prepared


@pytest.mark.parametrize("container", [lambda x: x, lambda x: {"model": x}, lambda x: {"swa": x}])
def test_an_averaged_model_loads_as_its_average(tmp_path, container):
    model = BurgessVAE(32)
    average = AveragedModel(model)
    for state in EXAMPLE, OTHER:
        model.load_state_dict(state)
        average.update_parameters(model)
    torch.save(container(average.state_dict()), tmp_path / "model.pt")
    expected = {key: 0.75 * value for key, value in EXAMPLE.items()}
    torch.testing.assert_close(load_model(tmp_path).state_dict(), expected)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("model.pt", load_model),
        ("specs.json", load_model),
        ("specs.json", lambda folder: pylatent.save_model(BurgessVAE(), folder)),
        ("weights", lambda folder: load_model(folder / "weights")),
        ("weights", lambda folder: pylatent.load_decoder(folder / "weights")),
        ("normal_encoder.pth", lambda folder: load_model("taskonomy:normal", weights=folder)),
        ("model-1.pt", pylatent.load_checkpoints),
        ("model-1.pt", lambda folder: pylatent.Snapshots(folder, BurgessVAE()).restore()),
        ("kl.json", lambda folder: pylatent.load_arrays(folder / "kl.json")),
        ("training.pt", lambda folder: pylatent.train(pylatent.open_dataset(FRAMES), folder)),
    ],
)
def test_a_fifo_is_refused(tmp_path, name, call):
    folder = shutil.copytree(EXAMPLES / "vae", tmp_path / "run")
    (folder / name).unlink(missing_ok=True)
    os.mkfifo(folder / name)
    with pytest.raises(PylatentError, match=f"^{folder / name}: is a pipe"):
        call(folder)
