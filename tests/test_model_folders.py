import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_array, random_images, snapshot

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
    snapshots,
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
    monkeypatch.setattr(snapshots, "monotonic", lambda: clock[0])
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
    torch.testing.assert_close(*(one["adam"].state_dict()["state"] for one in (resumed, trained)))
    assert resumed["adam"].param_groups[0]["lr"] == 1e-3 * np.cos(1)
    with pytest.raises(ValueError, match="names must suit a file"):
        Snapshots(tmp_path, {"../actor": trained["actor"]})


def test_arrays_go_through_json_exactly(tmp_path):
    arrays = {"x": np.float32([[0.1, np.inf]]), "n": np.array(2**62), "on": np.array([True])}
    save_arrays(arrays, tmp_path / "arrays.json")
    assert json.loads((tmp_path / "arrays.json").read_text())["on"] == [True]
    for name, values in load_arrays(tmp_path / "arrays.json").items():
        assert_same_array(values, arrays[name].astype(float) if name == "x" else arrays[name])
    (tmp_path / "arrays.json").write_text("[1]")
    with pytest.raises(PylatentError, match=r"arrays\.json: cannot be read"):
        load_arrays(tmp_path / "arrays.json")
