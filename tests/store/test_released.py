"""Stores, models and training runs that release 0.1.0 wrote: see released/README.md."""

import json
import pickle
import tarfile

import numpy as np
import pytest
import torch
import xxhash
from helpers import ROOT, assert_same_array, frames_encoded, random_images, snapshot, write_episode
from released.write import Pooling, image
from safetensors.numpy import load_file
from sources import tar, write
from torch.nn import functional

import pylatent
from pylatent.store.summary import describe

IDS = {
    "episodes": [
        f"{path}:{frame}"
        for path, frames in [("0.npz", 3), ("thread_0/rollout_0.npz", 4), ("z.npz", 5)]
        for frame in range(frames)
    ],
    "images": ["cat/1.png", "cat/2.png", "dog/1.png"],
    "wrapped": ["cat/1.png", "cat/2.png", "dog/1.png"],
    "tars": ["0.tar:a", "0.tar:b", "1.tar.gz:c"],
}
LABELS = {"images": [0, 0, 1], "wrapped": [0, 0, 1], "tars": [1, 0, 2]}


@pytest.fixture
def home(tmp_path):
    """The fixtures, with each manifest naming the source and model where they now lie."""
    for name in "fixtures", "diffusers":
        with tarfile.open(ROOT / f"tests/released/{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    for file in tmp_path.glob("stores/*/manifest.json"):
        manifest = json.loads(file.read_text().replace("/fixtures/", f"{tmp_path}/"))
        text = json.dumps(manifest | {"checksum": ""}, sort_keys=True)
        file.write_text(
            json.dumps(manifest | {"checksum": xxhash.xxh3_128_hexdigest(text.encode())})
        )
    return tmp_path


def source_of(home, name):
    return home / "sources" / ("images" if name == "wrapped" else name)


def model_of(home, name):
    return pylatent.wrap_module(Pooling(), 8) if name == "wrapped" else home / "model"


def rerun(home, name, out=None, **options):
    options |= {"views": "mirror,cutout"} if name == "images" else {}
    out = out or home / "stores" / name
    return pylatent.extract(source_of(home, name), model_of(home, name), out, **options)


def assert_same_rows(store, other):
    assert list(store.ids) == list(other.ids)
    assert (store.fields, store.label_fields) == (other.fields, other.label_fields)
    for field in store.fields + store.label_fields:
        np.testing.assert_allclose(store[field][:], other[field][:], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", IDS)
def test_a_store_opens_whole_and_is_left_as_it_is(home, name):
    folder = home / "stores" / name
    before = snapshot(folder)
    store = pylatent.open_store(folder)
    (shard,) = map(load_file, folder.glob("shards/*"))
    assert list(store.ids) == IDS[name]
    assert store.fields == (["features"] if name == "wrapped" else ["mu", "logvar"])
    for field in store.fields:
        assert_same_array(store[field][:], shard[field])
    if name in LABELS:
        assert store["labels"][:].tolist() == LABELS[name]
    assert "encoded again" in pylatent.verify(store, model=model_of(home, name))[-1]
    assert snapshot(folder) == before


def test_episodes_keep_their_side_arrays_and_their_order(home):
    store = pylatent.open_store(home / "stores/episodes")
    saved = [np.load(home / "sources/episodes" / path) for path in store.episodes]
    for number, name in enumerate(["ax", "actions", "action"]):
        assert_same_array(store.episode(number)["actions"], saved[number][name])
    assert store.episode(1).layout == "ctallec"


@pytest.mark.parametrize("name", IDS)
def test_a_rerun_encodes_only_what_is_new(home, name):
    before = pylatent.open_store(home / "stores" / name)
    rows = {field: before[field][:] for field in before.fields + before.label_fields}
    assert frames_encoded(rerun(home, name)) == 0
    source = source_of(home, name)
    if name == "episodes":
        write_episode(source / "zz.npz", 1, size=16)
    elif name == "tars":
        write(source / "2.tar", tar({"d.png": image(20), "d.cls": b"0"}))
    else:
        write(source / "dog/2.png", image(20))
    store = rerun(home, name)
    assert (frames_encoded(store), list(store.ids)[:-1]) == (1, IDS[name])
    for field, values in rows.items():
        assert_same_array(store[field][:-1], values)
    pylatent.verify(store, model=model_of(home, name))


def test_a_store_gains_captions_without_encoding(home):
    write(home / "sources/images/cat/2.txt", b"a cat")
    for name, captions in ("images", ["", "a cat", ""]), ("tars", ["", "", "a caption"]):
        assert "Not stored yet: caption" in "".join(pylatent.verify(home / "stores" / name))
        store = rerun(home, name)
        assert (store["caption"][:].tolist(), frames_encoded(store)) == (captions, 0)
        assert store["labels"][:].tolist() == LABELS[name]


def test_an_unfinished_store_is_finished(home):
    with pytest.raises(pylatent.PylatentError, match="unfinished"):
        pylatent.open_store(home / "stores/unfinished")
    write(home / "sources/unfinished/2.png", image(20))
    store = rerun(home, "unfinished")
    assert frames_encoded(store) == 1
    assert_same_rows(store, rerun(home, "unfinished", home / "clean"))


@pytest.mark.parametrize("lost", [False, True])
def test_a_diffusers_store_is_finished_without_the_columns_of_sizes(home, lost):
    source, model, out = home / "sources/unfinished", f"diffusers:{home}/vae", home / "stores/vae"
    write(source / "2.png", image(20))
    if lost:
        (out / "manifest.json").unlink()
    store = pylatent.extract(source, model, out)
    assert (frames_encoded(store), store.label_fields) == (1, [])
    assert "3 rows encoded again" in pylatent.verify(store)[-1]
    scaled = store.rows(scaled=True, view="random")[:]["z"]
    store = pylatent.extract(source, model, out, overwrite=True)
    assert store["original_size"][:].tolist() == [[8, 8]] * 3
    np.testing.assert_allclose(scaled, store["mu"][:] * 0.18215, atol=1e-5)


def test_a_model_folder_gives_its_weights_latents(home):
    model, state = pylatent.load_model(home / "model"), torch.load(home / "model/model.pt")
    assert (model.input.fit, pylatent.load_metadata(home / "model")["note"]) == (
        "crop",
        "a fixture",
    )

    def weights(layer):
        return state[f"encoder.{layer}.weight"], state[f"encoder.{layer}.bias"]

    frames = random_images(2, 32, 32, 3)
    x = torch.tensor(frames).permute(0, 3, 1, 2) / 255
    for layer in "conv1", "conv2", "conv3":
        x = functional.conv2d(x, *weights(layer), stride=2, padding=1).relu()
    for layer in "lin1", "lin2":
        x = functional.linear(x.flatten(1), *weights(layer)).relu()
    mu = functional.linear(x, *weights("mu_logvar_gen"))[:, ::2]
    assert mu.abs().min() > 1e-4
    torch.testing.assert_close(model.encode(frames)["mu"], mu, rtol=1e-4, atol=1e-7)


def test_a_training_run_goes_on(home):
    losses = (home / "training/losses.csv").read_text()
    source, folder = home / "sources/episodes", home / "training"
    pylatent.train(source, folder, latent_size=3, epochs=3, validation=0, quiet=True)
    assert (folder / "losses.csv").read_text().startswith(f"{losses}3,")
    assert pylatent.load_metadata(folder)["epochs"] == 3


@pytest.mark.parametrize("lost", [False, True])
def test_a_store_keeps_dropping_alpha_and_says_so(home, caplog, lost):
    write(home / "sources/images/dog/2.png", image(20, 4))
    assert "alpha" in "".join(describe(home / "stores/images"))
    with pytest.raises(pylatent.PylatentError, match="background none, not white"):
        rerun(home, "images", background="white")
    if lost:
        (home / "stores/images/manifest.json").unlink()
    for encoded in 1, 0:
        caplog.clear()
        store = rerun(home, "images")
        assert (frames_encoded(store), "drops alpha" in caplog.text) == (encoded, True)
    assert_same_rows(store, rerun(home, "images", home / "none", background="none"))
    dropped = store["mu"][:]
    assert not np.allclose(rerun(home, "images", overwrite=True)["mu"][:], dropped, 1e-3, 0)


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize(("name", "redone"), [("misread-tars", 3), ("dreamer", 4)])
def test_a_rerun_corrects_what_was_misread(home, name, redone, moved):
    if name == "misread-tars":
        with pytest.raises(pylatent.PylatentError, match=r"0\.tar.*\n1\.tar"):
            pylatent.verify(home / "stores" / name)
    source = home / "sources" / name
    source = source.rename(home / "elsewhere") if moved else source
    store = pylatent.extract(source, home / "model", home / "stores" / name)
    clean = pylatent.extract(source, home / "model", home / "clean")
    assert (frames_encoded(store), store.has_episodes) == (redone, name == "dreamer")
    assert_same_rows(store, clean)


def test_the_usual_names_are_not_taken_for_ctallecs(home):
    store = pylatent.open_store(home / "stores/usual-names")
    with pytest.raises(pylatent.PylatentError, match="`action_order="):
        store.windows(2)
    assert store.windows(2, action_order="frame-first")[0]["actions"].tolist() == [0, 1]
    with pytest.raises(pylatent.PylatentError, match="`action_order="):
        rerun(home, "usual-names").windows(2)
    store = rerun(home, "usual-names", action_order="action-first")
    assert (frames_encoded(store), store.windows(2)[0]["actions"].tolist()) == (0, [1, 2])


def test_a_reader_of_version_1_outlasts_the_stores_migration(home):
    store = pylatent.open_store(home / "stores/images")
    pickled, ids, mu = pickle.dumps(store), list(store.ids), store["mu"][:]
    write(home / "sources/images/ant/1.png", image(20))
    assert rerun(home, "images").manifest["format_version"] == 2
    reader = pickle.loads(pickled)
    assert (list(reader.ids), reader["labels"][:].tolist()) == (ids, LABELS["images"])
    assert_same_array(reader["mu"][:], mu)
