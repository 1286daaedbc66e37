"""A new architecture or hub is one class and one line in a table."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import random_images, relative_error
from torch import nn

import pylatent
from pylatent import PylatentError, load_model, preprocess
from pylatent.models import is_model, zoo
from pylatent.models.base import LIBRARIES, VAE, Autoencoder, InputSpec, Model, NativeLayers
from pylatent.models.inference.prepare import prepare_for_cpu
from pylatent.models.native import INSTRUCTION_SETS, native_encoder
from pylatent.models.zoo.hubs import Hub, HubModel

FRAMES = random_images(6, 32, 32, 3)


class ToyEncoder(Model):
    architecture = "toy"
    option_names = ("gain",)

    def __init__(self, width=4):
        super().__init__()
        self.input, self.gain = InputSpec(32, 32, 3), 1.0
        self.patches = nn.Conv2d(3, width, 8, 8)

    @classmethod
    def sized_for(cls, state):
        return cls(len(state["patches.weight"]))

    def forward(self, x):
        return {"features": self.gain * self.patches(x)}


class ToyVAE(VAE):
    architecture = "toy-vae"
    decoder_names = ("up",)
    sizes = (32,)

    def __init__(self, latent_size=2, channels=3, size=32, width=32):
        super().__init__(latent_size, channels, size)
        self.first = nn.Conv2d(channels, width, 4, 2, 1)
        self.second = nn.Conv2d(width, 32, 4, 2, 1)
        self.mean, self.spread = nn.Linear(2048, latent_size), nn.Linear(2048, latent_size)
        self.up = nn.Linear(latent_size, channels * size * size)

    @classmethod
    def sized_for(cls, state):
        return cls(len(state["mean.weight"]), state["first.weight"].shape[1])

    def forward(self, x):
        x = self.second(self.first(x).relu()).relu().flatten(1)
        return {"mu": self.mean(x), "logvar": self.spread(x)}

    def logits(self, z):
        return self.up(z).unflatten(1, (-1, 32, 32))

    def native_layers(self):
        mu, logvar = ((head.weight, head.bias) for head in (self.mean, self.spread))
        return NativeLayers([self.first, self.second], mu, logvar)


class ToyHubModel(HubModel, Autoencoder):
    architecture = "toyhub"
    weights_name = "toy.safetensors"

    def __init__(self, name):
        super().__init__()
        with self.loading(name, "Name a toy's folder."):
            config = self.fetch_config(place := self.locate(name)).read_json()
            self.fetch_weights(place)
            self.network = nn.Conv2d(3, 3, 1)
            self.network.load_state_dict(self.read_weights())
        self.input = InputSpec(config["size"], config["size"], 3)
        self.latent_shape = 3, "H", "W"

    def forward(self, x):
        return {"mu": self.network(x)}

    def images_from(self, z):
        return z.sigmoid()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(zoo.HUBS, "toyhub", Hub(ToyHubModel))
    monkeypatch.setitem(LIBRARIES, __name__, False)  # not needed for a file inside pylatent
    zoo.ARCHITECTURES.extend([ToyEncoder, ToyVAE])
    yield
    del zoo.ARCHITECTURES[-2:]


def assert_extracts(name, model, out):
    store = pylatent.extract(FRAMES, name, out, devices="cpu", quiet=True)
    for field, values in model(preprocess(FRAMES)).items():
        assert relative_error(store[field][:], values.detach()) < 1e-5
    return store


def test_an_architecture_is_found_in_a_checkpoint_and_keeps_its_options(tmp_path):
    model = ToyEncoder(5)
    state = {f"net.{key}": x for key, x in model.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "last.ckpt")
    assert_extracts(tmp_path / "last.ckpt", model, tmp_path / "first")
    model.gain = 3.0
    folder = pylatent.save_model(model, tmp_path / "run")
    assert (
        assert_extracts(folder, model, tmp_path / "next").manifest["recipe"]["model"]["gain"] == 3
    )
    assert load_model(pylatent.save_model(model.fitted(48), folder)).input.height == 48
    torch.save({"fc.bias": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(PylatentError, match=r"unknown network.*toy, toy-vae"):
        load_model(tmp_path / "other.pt")


def test_a_vae_trains_draws_and_runs_natively(tmp_path):
    data = pylatent.open_dataset(FRAMES)
    options = {"latent_size": 3, "epochs": 1, "device": "cpu", "quiet": True}
    model = pylatent.train(data, tmp_path / "run", arch="toy-vae", **options)
    assert (type(model), model.latent_size) == (ToyVAE, 3)
    assert prepare_for_cpu(model).name.startswith("native") == bool(INSTRUCTION_SETS)
    assert_extracts(tmp_path / "run", model, tmp_path / "out")
    assert "through toy-vae" in pylatent.show(data, model=model).axes[0].get_title("left")


def test_layers_that_the_kernel_would_misread_are_left_to_torch(monkeypatch):
    assert native_encoder(ToyVAE(width=16)) is None
    described = ToyVAE.native_layers
    monkeypatch.setattr(
        ToyVAE, "native_layers", lambda self: described(self)._replace(hidden=[self.first])
    )
    assert native_encoder(ToyVAE()) is None


def test_a_hub_is_named_loaded_found_again_and_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = nn.Conv2d(3, 3, 1)
    (tmp_path / "net").mkdir()
    safetensors.torch.save_file(network.state_dict(), "net/toy.safetensors")
    (tmp_path / "net/config.json").write_text(json.dumps({"size": 32}))
    np.save("frames.npy", FRAMES)
    assert is_model("toyhub:./net")
    store = pylatent.extract("frames.npy", "toyhub:./net", "out", devices="cpu", quiet=True)
    assert relative_error(store["mu"][:], network(preprocess(FRAMES)).detach()) < 1e-5
    figure = pylatent.show("frames.npy", model="toyhub:./net")
    assert "through toyhub" in figure.axes[0].get_title("left")
    monkeypatch.chdir(tmp_path / "out")
    assert pylatent.verify(".")[-1].startswith("Sample: ")
    with pytest.raises(PylatentError, match=r"^toyhub:\./absent: cannot be loaded.*toy's folder"):
        load_model("toyhub:./absent")
    with pytest.raises(PylatentError, match=r"no such file.*toyhub:NAME"):
        load_model("absent")
