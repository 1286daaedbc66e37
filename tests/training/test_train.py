import csv
import json
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import EXAMPLES, random_images, snapshot, torch_settings
from PIL import Image
from torch.distributions import Bernoulli, Normal, kl_divergence
from typer.testing import CliRunner

from pylatent import PylatentError, extract, load_model, open_dataset
from pylatent.cli import app
from pylatent.models import BurgessVAE, Snapshots, load_checkpoints, save_model
from pylatent.training import folder, steps, train
from pylatent.training.setup import new_model, split_loaders

# Never black, so that a cutout shows.
IMAGES = random_images(20, 4, 4, 1).clip(1).repeat(8, 1).repeat(8, 2)
OPTIONS = {"latent_size": 3, "batch_size": 8, "validation": 0.2, "cutout": 8, "device": "cpu"}
CPU = torch.device("cpu")


def run(out, epochs=2, images=IMAGES, **options):
    return train(open_dataset(images), out, epochs=epochs, quiet=True, **OPTIONS | options)


def losses(out):
    rows = csv.DictReader((out / "losses.csv").read_text().splitlines())
    return [{name: float(value) for name, value in row.items()} for row in rows]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return run(out, 4, snapshot_every=2).weights_hash(), out


def test_it_learns(tmp_path):
    images = np.zeros((32, 32, 32, 1), np.uint8)
    images[::2, :16] = images[1::2, :, :16] = 255
    model = run(tmp_path, 12, images, batch_size=2, cutout=0, lr=0.003)
    # The mean image, which needs no latent, is off by 0.25.
    assert (
        np.abs(model.reconstruct(images).permute(0, 2, 3, 1).numpy() - images / 255).mean() < 0.05
    )
    history = losses(tmp_path)
    assert history[-1]["validation_loss"] < history[0]["validation_loss"] / 5


def test_the_loss_is_the_beta_vaes_and_cutout_spares_the_target():
    settings = steps.Settings(20, 1e-3, 4.0, 8, 0.0, 0)
    model, seen = BurgessVAE(3, 1, 32), {}
    model.register_forward_hook(lambda _, x, latents: seen.update(latents, x=x[0]))
    model.decoder["convT3"].register_forward_hook(lambda *call: seen.update(logits=call[2]))
    model.decoder["lin1"].register_forward_hook(lambda _, z, out: seen.update(z=z[0]))
    loader, _ = split_loaders(open_dataset(IMAGES), settings, CPU)
    terms = steps.Trainer(model, settings, 255.0).run_epoch(loader, 0, lambda count: None)

    ((rows, _),) = loader.raw_batches(0)
    clean = torch.from_numpy(IMAGES[rows]).permute(0, 3, 1, 2) / 255
    covered = (seen["x"] - clean).abs() > 1e-6
    assert not seen["x"][covered].any()
    assert all(16 <= area <= 64 for area in covered.sum((1, 2, 3)))
    posterior = Normal(seen["mu"], seen["logvar"].exp().sqrt())
    assert 0.7 < ((seen["z"] - posterior.mean) / posterior.stddev).std() < 1.3
    error = -Bernoulli(logits=seen["logits"], validate_args=False).log_prob(clean).sum().item() / 20
    kl = kl_divergence(posterior, Normal(0, 1)).sum().item() / 20
    assert terms[1:] == pytest.approx([error, kl], rel=1e-4)
    assert terms[0] - terms[1] == pytest.approx(4 * kl, abs=1e-3)


def test_validation_images_are_never_trained_on():
    settings = steps.Settings(8, 1e-3, 1.0, 0, 0.25, 0)
    for data, runs in (open_dataset(IMAGES), 5), (open_dataset(EXAMPLES / "rollouts"), 2):
        kept, held = (set(loader.data.ids) for loader in split_loaders(data, settings, CPU))
        assert (len(held), kept ^ held) == (len(data) / 4, set(data.ids))
        assert np.count_nonzero(np.diff([id_ in held for id_ in data.ids])) <= 2 * runs


def test_training_further_equals_one_run(tmp_path, unbroken):
    state, settings = torch.get_rng_state(), torch_settings()
    sweep = {"lr": np.float64(1e-3), "batch_size": np.int64(8), "seed": np.int64(0)}
    first = run(tmp_path, 2, **sweep).weights_hash()
    with torch.no_grad():
        assert run(tmp_path, 4).weights_hash() == unbroken[0] != first
    assert losses(tmp_path) == losses(unbroken[1])
    saved = [(epoch, model.weights_hash()) for epoch, model in load_checkpoints(unbroken[1])]
    assert saved == [(2, first), (4, unbroken[0])]
    assert torch.equal(state, torch.get_rng_state())
    assert settings == torch_settings()
    assert run(tmp_path / "other", 2, seed=1).weights_hash() != first


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(steps.Trainer, "_terms", 5), (folder, "save_model", 1), (folder, "save_model", 4)],
)
def test_an_interrupted_run_ends_with_the_same_files(
    tmp_path, monkeypatch, unbroken, owner, name, call
):
    calls, real = [], getattr(owner, name)

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, 4, snapshot_every=2)
    assert run(tmp_path, 4, snapshot_every=2).weights_hash() == unbroken[0]
    assert [epoch for epoch, _ in load_checkpoints(tmp_path)] == [2, 4]
    assert losses(tmp_path) == losses(unbroken[1])


def test_a_kill_keeps_every_finished_epoch(tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    out = tmp_path / "model"
    command = [sys.executable, "-m", "pylatent", "train", tmp_path / "images.npy", "--out", out]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    with subprocess.Popen([*command, "--epochs=1000"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"epoch 1/1000: loss")
            with pytest.raises(PylatentError, match="another process is writing"):
                run(out)
        finally:
            process.send_signal(signal.SIGKILL)
        reported = 1 + len(process.stdout.readlines())
    done = len(torch.load(out / "training.pt")["losses"])
    assert done >= reported
    assert run(out, done + 1).weights_hash() == run(tmp_path / "whole", done + 1).weights_hash()
    assert not list(out.glob("*.partial"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta": 2.0}, "trained with beta 1.0, not 2.0"),
        ({"arch": "world-models"}, "trained with arch burgess, not world-models"),
        ({"images": IMAGES[::-1]}, "trained with other images"),
        ({"epochs": 3}, "has had 4 epochs already"),
    ],
)
def test_another_run_is_refused(unbroken, change, message):
    before = snapshot(unbroken[1])
    with pytest.raises(PylatentError, match=message):
        run(unbroken[1], **{"epochs": 5} | change)
    assert snapshot(unbroken[1]) == before


def test_another_model_goes_only_with_overwrite_and_a_good_epoch(tmp_path):
    other = BurgessVAE()
    save_model(other, tmp_path, {"loss": "btcvae"})
    (tmp_path / "model-7.pt").write_bytes((tmp_path / "model.pt").read_bytes())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(PylatentError, match=r"already holds model-7\.pt"):
        run(tmp_path)
    with pytest.raises(PylatentError, match="not finite in epoch 1"):
        run(tmp_path, lr=1e30, overwrite=True)
    assert load_model(tmp_path).weights_hash() == other.weights_hash()

    assert run(tmp_path, 1, overwrite=True).latent_size == 3
    assert load_checkpoints(tmp_path) == []
    assert "loss" not in json.loads((tmp_path / "specs.json").read_text())
    assert (tmp_path / "notes.txt").read_text() == "mine"
    save_model(other, tmp_path)
    with pytest.raises(PylatentError, match="is not from the run"):
        run(tmp_path)
    (tmp_path / "training.pt").write_bytes(b"PK")
    with pytest.raises(PylatentError, match=r"training\.pt: cannot be resumed"):
        run(tmp_path)


def test_a_full_disk_is_named_and_costs_no_model(tmp_path):
    other = BurgessVAE()
    save_model(other, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(PylatentError, match=r"training\.pt: cannot be written"):
            run(tmp_path, 1, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_model(tmp_path).weights_hash() == other.weights_hash()


def test_other_checkpoints_in_the_folder_keep_their_rules(tmp_path):
    plain, cropping = BurgessVAE(), BurgessVAE().fitted(fit="crop")
    torch.save(plain.state_dict(), tmp_path / "best.pth")
    assert run(tmp_path, 1).input != plain.input
    Snapshots(tmp_path, {"ema": cropping}).save(1)
    run(tmp_path, 1, overwrite=True)
    assert load_model(tmp_path / "best.pth").input == plain.input
    assert load_model(tmp_path / "ema-1.pt").input == cropping.input


def test_a_copy_keeps_its_rule_when_its_original_is_overwritten(tmp_path):
    cropping = BurgessVAE().fitted(fit="top-left")
    save_model(cropping, tmp_path)
    (tmp_path / "best.pt").write_bytes((tmp_path / "model.pt").read_bytes())
    for _ in range(2):
        assert run(tmp_path, 1, overwrite=True).input != cropping.input
        assert load_model(tmp_path / "best.pt").input == cropping.input


def test_a_thumbnail_does_not_decide_the_models_size(tmp_path):
    for number, side in enumerate([16, 80, 90]):
        Image.fromarray(random_images(side, side, 3)).save(tmp_path / f"{number}.png")
    model, _ = new_model("burgess", 3, open_dataset(tmp_path), 0)
    assert model.input.height == 64


def test_pixels_of_0_and_1_train_as_0_and_255(tmp_path):
    data = open_dataset(IMAGES % 2, pixel_range=(0, 1))
    masks = train(data, tmp_path / "masks", epochs=1, quiet=True, **OPTIONS)
    assert masks.weights_hash() == run(tmp_path / "bytes", 1, IMAGES % 2 * 255).weights_hash()


@pytest.mark.parametrize(("arch", "side"), [("burgess", 32), ("world-models", 64)])
def test_the_command_writes_a_model_that_extracts_as_it_was_trained(tmp_path, arch, side):
    source, out = tmp_path / "celeba", tmp_path / "model"
    source.mkdir()
    images = random_images(3, 20, 28, 3)
    for number, image in enumerate(images):
        Image.fromarray(image).save(source / f"{number}.png")
    options = f"--arch {arch} --epochs 1 --fit crop --channel-order bgr --device cpu".split()
    result = CliRunner().invoke(app, ["train", str(source), "--out", str(out), *options])
    assert "validation" in result.output, result.exception
    model = load_model(out)
    assert model.architecture == arch
    squares = (Image.fromarray(image[:, 4:24, ::-1]) for image in images)
    pixels = np.stack([crop.resize((side, side), Image.Resampling.BILINEAR) for crop in squares])
    expected = model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)["mu"]
    store = extract(source, out, tmp_path / "latents", quiet=True)
    np.testing.assert_allclose(store["mu"][:], expected, atol=1e-6)


def test_the_test_split_is_left_out(tmp_path, unbroken):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/train.npy", IMAGES)
    np.save(tmp_path / "in/test.npy", IMAGES[:5])
    model = train(tmp_path / "in", tmp_path / "out", epochs=4, quiet=True, **OPTIONS)
    assert model.weights_hash() == unbroken[0]


@pytest.mark.parametrize(
    "option",
    [
        {"arch": "vq"}, {"epochs": 0}, {"batch_size": 0}, {"lr": float("nan")}, {"beta": -1},
        {"validation": 1}, {"latent_size": 10**9}, {"cutout": -1}, {"size": 48},
        {"device": "cuda:99"},
    ],
)  # fmt: skip
def test_a_bad_option_is_named_before_anything_is_written(tmp_path, option):
    with pytest.raises(PylatentError, match=f"^`{min(option)}="):
        train(EXAMPLES / "rollouts", tmp_path / "out", **option)
    assert not (tmp_path / "out").exists()
