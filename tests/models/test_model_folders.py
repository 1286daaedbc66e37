import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_array, random_images, snapshot
from torch.optim.swa_utils import AveragedModel

from pylatent import PylatentError, load_model
from pylatent.models import (
    BurgessVAE,
    Snapshots,
    WorldModelsVAE,
    load_arrays,
    load_checkpoints,
    load_metadata,
    save_arrays,
    save_metadata,
    save_model,
    saving,
)

FRAMES = random_images(2, 40, 56, 1)


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def test_a_saved_folder_is_what_disvae_reads(tmp_path):
    model = BurgessVAE(7, 1, 32).to(memory_format=torch.channels_last)
    (tmp_path / "specs.json").write_text('{"loss": "btcvae", "latent_dim": 99}', "utf-8-sig")
    save_model(model, tmp_path, {"lr": np.float32(0.5), "source": Path("é")})
    specs = json.loads((tmp_path / "specs.json").read_text("ascii"))
    del specs["pylatent"]
    assert specs == {
        **{"img_size": [1, 32, 32], "latent_dim": 7, "model_type": "Burgess"},
        **{"loss": "btcvae", "lr": 0.5, "source": "é"},
    }
    state = torch.load(tmp_path / "model.pt", weights_only=True)
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
    assert all(weight.is_contiguous() for weight in state.values())


@pytest.mark.parametrize("kind", [BurgessVAE, WorldModelsVAE])
def test_the_input_rule_comes_back(tmp_path, kind):
    model = kind(5, 1).fitted(fit="crop")
    loaded = load_model(save_model(model, tmp_path / "a/b", {"dataset": "celeba"}))
    assert loaded.input == model.input
    assert torch.equal(loaded.encode(FRAMES)["mu"], model.encode(FRAMES)["mu"])


def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    save_model(BurgessVAE(), tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(PylatentError, match=r"specs\.json: cannot be written as JSON"):
        save_model(BurgessVAE(), tmp_path, {"bad": object()})

    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(PylatentError, match="No space left"):
        save_model(BurgessVAE(), tmp_path)
    assert snapshot(tmp_path) == before


def test_metadata_is_merged_and_a_damaged_rule_is_named(tmp_path):
    save_metadata({"a": 1, "b": 2}, tmp_path)
    save_metadata({"b": 3}, tmp_path)
    assert load_metadata(tmp_path) == {"a": 1, "b": 3}
    ours = load_metadata(save_model(BurgessVAE(), tmp_path))["pylatent"]
    ours["input"]["fit"] = "stretch"
    save_metadata({"pylatent": ours}, tmp_path)
    with pytest.raises(PylatentError, match=r"specs\.json: .*'stretch'"):
        load_model(tmp_path)


def test_checkpoints_come_in_numeric_order_by_exact_name(tmp_path):
    models = {epoch: BurgessVAE(2, 1, 32).fitted(fit="crop") for epoch in (10, 0, 9)}
    for epoch, model in models.items():
        Snapshots(tmp_path, model).save(epoch)
    for name in "model-5.pt.bak", "old-model-6.pt", "model-best.pt", "model.pt":
        (tmp_path / name).touch()
    loaded = load_checkpoints(tmp_path)
    assert [epoch for epoch, _ in loaded] == [0, 9, 10]
    assert all(same_weights(model, models[epoch]) for epoch, model in loaded)
    assert loaded[0][1].input.fit == "crop"


def test_each_named_model_keeps_its_own_rule(tmp_path):
    models = {"model": BurgessVAE(), "ema-small": BurgessVAE(2, 1, 32).fitted(fit="crop")}
    Snapshots(tmp_path, models).save(1)
    for name, model in models.items():
        assert load_checkpoints(tmp_path, name=name)[0][1].input == model.input
    assert load_metadata(tmp_path)["latent_dim"] == 10


def test_snapshots_fall_due_by_step_or_time(tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(saving, "monotonic", lambda: clock[0])
    saver = Snapshots(tmp_path, torch.nn.Linear(1, 1), every_steps=5, every_seconds=30)
    for step in range(1, 11):
        clock[0] += 10
        saver.step(step)
    assert {file.name for file in tmp_path.iterdir()} == {f"model-{n}.pt" for n in (3, 5, 8, 10)}


def test_the_last_whole_set_of_named_snapshots_is_restored(tmp_path):
    def fresh():
        actor = torch.nn.Linear(2, 1)
        return {"actor": actor, "adam": torch.optim.Adam(actor.parameters())}

    trained, resumed = fresh(), fresh()
    assert Snapshots(tmp_path / "none", resumed).restore() is None
    trained["actor"](torch.ones(2)).backward()
    trained["adam"].step()
    torch.optim.lr_scheduler.LambdaLR(trained["adam"], lambda step: np.cos(step + 1))
    Snapshots(tmp_path, trained).save(4)
    Snapshots(tmp_path, {"actor": fresh()["actor"]}).save(8)
    assert Snapshots(tmp_path, resumed).restore() == 4
    assert same_weights(resumed["actor"], trained["actor"])
    torch.testing.assert_close(*(run["adam"].state_dict()["state"] for run in (resumed, trained)))
    assert resumed["adam"].param_groups[0]["lr"] == 1e-3 * np.cos(1)
    with pytest.raises(ValueError, match="names must suit a file"):
        Snapshots(tmp_path, {"../actor": trained["actor"]})


def test_arrays_go_through_json_exactly(tmp_path):
    arrays = {"x": np.float32([[0.1, np.inf]]), "n": np.array(2**62), "on": np.array([True])}
    arrays["hashes"] = np.uint64([2**63 + 1, 1])
    save_arrays(arrays, tmp_path / "arrays.json")
    assert json.loads((tmp_path / "arrays.json").read_text())["on"] == [True]
    for name, values in load_arrays(tmp_path / "arrays.json").items():
        assert_same_array(values, arrays[name].astype(float) if name == "x" else arrays[name])
    (tmp_path / "arrays.json").write_text("[1]")
    with pytest.raises(PylatentError, match=r"arrays\.json: cannot be read"):
        load_arrays(tmp_path / "arrays.json")


def test_specs_leave_a_checkpoint_of_another_name_as_it_was(tmp_path):
    names = "best.pth", "other-3.pt", "model-best.pt"
    for name in names:
        torch.save(BurgessVAE(2, 1, 32).state_dict(), tmp_path / name)
    before = [load_model(tmp_path / name).encode(FRAMES)["mu"] for name in names]
    save_model(BurgessVAE(2, 1, 32).fitted(fit="crop"), tmp_path, {"dataset": "celeba"})
    for name, expected in zip(names, before, strict=True):
        model = load_model(tmp_path / name)
        assert torch.equal(model.encode(FRAMES)["mu"], expected)
        assert "default settings" in model.notes[0]
    save_model(BurgessVAE(2, 1, 32), tmp_path)
    assert load_model(tmp_path / "best.pth").notes == ()
    (tmp_path / "specs.json").write_text("damaged")
    assert torch.equal(load_model(tmp_path / "best.pth").encode(FRAMES)["mu"], before[0])


def test_saving_again_changes_the_rule_of_no_copy(tmp_path):
    def rules():
        return [load_model(tmp_path / name).input.fit for name in ("first.pt", "best.pt")]

    model = BurgessVAE(2, 1, 32)
    save_model(model, tmp_path / "elsewhere")
    shutil.copy(tmp_path / "elsewhere/model.pt", tmp_path / "first.pt")
    save_model(model.fitted(fit="crop"), tmp_path)
    shutil.copy(tmp_path / "model.pt", tmp_path / "best.pt")
    for later in model.fitted(fit="top-left"), BurgessVAE(2, 1, 32).fitted(fit="resize-crop"):
        save_model(later, tmp_path)
        assert rules() == ["squash", "crop"]
    shutil.copy(tmp_path / "model.pt", tmp_path / "best.pt")
    assert rules() == ["squash", "resize-crop"]


def test_a_link_or_copy_takes_the_rule_of_its_snapshot(tmp_path):
    Snapshots(tmp_path / "run", BurgessVAE().fitted(fit="crop")).save(3)
    (tmp_path / "best.pt").symlink_to(tmp_path / "run/model-3.pt")
    (tmp_path / "run/copy.pth").write_bytes((tmp_path / "best.pt").read_bytes())
    for name in "best.pt", "run/copy.pth":
        assert load_model(tmp_path / name).input.fit == "crop"


@pytest.mark.parametrize("seed", range(4))
def test_every_file_keeps_the_rule_that_it_was_saved_with(tmp_path, seed):
    rng = np.random.default_rng(seed)
    models = [
        BurgessVAE(2, 1, 32),
        BurgessVAE(3, 1, 32).fitted(fit="crop"),
        BurgessVAE(4, 1, 64).fitted(channel_order="bgr"),
    ]
    # It starts as a folder of disvae's, which resized CelebA by Lanczos.
    (tmp_path / "specs.json").write_text('{"dataset": "celeba"}')
    rules = dict.fromkeys(["model.pt", "model-0.pt"], replace(models[0].input, resize="lanczos"))
    for name in rules:
        torch.save(models[0].state_dict(), tmp_path / name)
    latent_size = None
    for _ in range(10):
        model, step = models[rng.integers(3)], rng.integers(4)
        if name := ["", "model", "ema"][rng.integers(3)]:
            Snapshots(tmp_path, {name: model}).save(step)
            rules[f"{name}-{step}.pt"] = model.input
        else:
            save_model(model, tmp_path, {"dataset": "mnist"})
            rules["model.pt"], latent_size = model.input, model.latent_size
        assert {file: load_model(tmp_path / file).input for file in rules} == rules
        assert load_metadata(tmp_path).get("latent_dim") == latent_size


def test_snapshots_of_a_wrapped_model_keep_its_rule(tmp_path):
    model = BurgessVAE(2, 1, 32).fitted(fit="crop")
    wrapped = {"model": torch.nn.DataParallel(model), "ema": AveragedModel(model)}
    Snapshots(tmp_path, wrapped).save(1)
    for name in wrapped:
        assert load_checkpoints(tmp_path, name=name)[0][1].input == model.input


def test_a_renamed_module_does_not_restart_training(tmp_path):
    actor, critic = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    both = Snapshots(tmp_path, {"actor": actor, "critic": critic})
    Snapshots(tmp_path, {"actor": actor}).save(1)
    assert both.restore() is None  # as after a kill during the first save
    Snapshots(tmp_path, {"actor": actor}).save(2)
    with pytest.raises(PylatentError, match="no step that has all of actor, critic"):
        both.restore()


def test_a_change_that_the_folder_would_lose_is_refused(tmp_path):
    model = WorldModelsVAE(2, 1)
    model.encoder[1] = torch.nn.Tanh()
    with pytest.raises(PylatentError, match="would load with other latents"):
        save_model(model, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_hooks_and_subclasses_that_keep_the_latents_are_saved(tmp_path):
    class ForTraining(BurgessVAE):
        def forward(self, x):
            return tuple(super().forward(x).values())

    hooked = BurgessVAE()
    hooked.register_forward_hook(lambda *_: None)
    for model in hooked, ForTraining():
        assert same_weights(load_model(save_model(model, tmp_path)), model)
