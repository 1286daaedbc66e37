"""What is fetched from the Hugging Face hub, by its real client from a local server."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import timm
from huggingface_hub import constants, hf_hub_download
from test_hubs import PHOTOS, assert_equals_diffusers, timm_folder, vae_folder
from test_transformers import saved

from pylatent import PylatentError, extract, load_model, verify
from pylatent.models.names import absolute_name
from pylatent.models.zoo.autoencoders.adapters import ADAPTERS

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, name = self.path.split("/", 5)[4:]  # after /OWNER/NAME/resolve/
        commit = self.server.refs.get(revision, revision)
        self.server.asked.append(name)
        if self.server.is_down:
            return None  # the connection closes unanswered
        file = self.server.commits.get(commit, self.server.folder) / name
        self.server.refs |= self.server.moves
        data = file.read_bytes() if file.exists() else b""
        self.send_response(200 if data else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", len(data))
        if not (data or self.server.is_mirror):
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub whose every repository is `folder`, with an empty cache. `asked` lists its requests.

    `commits` may give other commits folders of their own, and `refs` take `moves` after a request.
    """
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.is_down = tmp_path / "hub", [], False
        server.refs, server.moves, server.commits, server.is_mirror = {"main": OLD}, {}, {}, False
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("subfolder", ["", "vae"])
@pytest.mark.parametrize("is_local", [False, True])
def test_fp16_weights_are_loaded_only_if_there_are_no_others(hub, subfolder, is_local):
    name = f"diffusers:{hub.folder if is_local else 'owner/net'}"
    network = vae_folder(hub.folder / subfolder, variant="fp16")
    model = load_model(name)
    assert_equals_diffusers(model.fitted(16), network, 16)
    (note,) = model.notes
    assert "diffusion_pytorch_model.fp16.safetensors was loaded" in note

    network = vae_folder(hub.folder / subfolder)
    model = load_model(name)
    assert_equals_diffusers(model.fitted(16), network, 16)
    assert model.notes == ()


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_cached_pipeline_loads_after_one_request_to_a_hub_that_is_down(hub, variant):
    network = vae_folder(hub.folder / "vae", variant=variant)
    for file in (hub.folder / "vae").iterdir():  # as diffusers does, with no look at the root
        hf_hub_download("owner/net", f"vae/{file.name}")
    hub.asked, hub.is_down = [], True
    assert_equals_diffusers(load_model("diffusers:owner/net").fitted(16), network, 16)
    assert len(hub.asked) == 1


def test_a_repository_without_safetensors_is_refused_by_the_files_name(hub):
    vae_folder(hub.folder, safe_serialization=False)
    with pytest.raises(PylatentError, match=r"no diffusion_pytorch_model\.safetensors, and pickl"):
        load_model("diffusers:owner/net")


def test_another_kind_of_network_is_refused_before_its_weights_are_fetched(hub):
    vae_folder(hub.folder)
    (hub.folder / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    with pytest.raises(PylatentError, match="it is a UNet2DModel"):
        load_model("diffusers:owner/net")
    assert set(hub.asked) == {"config.json"}


def test_a_class_that_diffusers_lacks_is_refused_before_its_weights_are_fetched(hub, monkeypatch):
    monkeypatch.setitem(ADAPTERS, "AutoencoderNew", ADAPTERS["AutoencoderKL"])
    vae_folder(hub.folder)
    (hub.folder / "config.json").write_text('{"_class_name": "AutoencoderNew"}')
    with pytest.raises(PylatentError, match=r"has no AutoencoderNew\. Upgrade it"):
        load_model("diffusers:owner/net")
    assert set(hub.asked) == {"config.json"}


@pytest.mark.parametrize(("key", "value"), [("crop_pct", 1.15), ("crop_mode", "border")])
def test_a_timm_model_that_pads_is_refused_before_its_weights_are_fetched(hub, key, value):
    timm_folder(hub.folder, **{key: value})
    with pytest.raises(PylatentError, match=f"timm:owner/net: .*{key} is .?{value}.*wrap_module"):
        load_model("timm:owner/net")
    assert set(hub.asked) == {"config.json"}


def test_timms_own_name_of_a_model_that_pads_is_refused_with_no_request(hub):
    assert timm.get_pretrained_cfg("volo_d4_448").crop_pct > 1
    with pytest.raises(PylatentError, match=r"timm:volo_d4_448: .*crop_pct is 1\.15"):
        load_model("timm:volo_d4_448")
    assert hub.asked == []


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("is_local", [False, True])
def test_sharded_weights_load(hub, variant, is_local):
    network = vae_folder(hub.folder / "vae", variant=variant, max_shard_size="50KB")
    assert len(list(hub.folder.glob("vae/*.safetensors"))) > 1
    model = load_model(f"diffusers:{hub.folder if is_local else 'owner/net'}")
    assert_equals_diffusers(model.fitted(16), network, 16)
    assert len(model.notes) == bool(variant)


@pytest.mark.parametrize(
    ("shard", "problem"),
    [
        ("../other.safetensors", "no safetensors file beside it"),
        ("/other.safetensors", "no safetensors file beside it"),
        ("weights.bin", "no safetensors file beside it"),
        ("absent.safetensors", "it has no absent.safetensors, which .*index.json names"),
    ],
)
def test_an_index_may_name_only_safetensors_files_beside_it(tmp_path, shard, problem):
    vae_folder(tmp_path, max_shard_size="50KB")
    (file,) = tmp_path.glob("*.index.json")
    index = json.loads(file.read_text())
    index["weight_map"]["quant_conv.bias"] = shard
    file.write_text(json.dumps(index))
    with pytest.raises(PylatentError, match=problem):
        load_model(f"diffusers:{tmp_path}")


WRITERS = {"timm": timm_folder, "diffusers": vae_folder, "transformers": saved}


def two_commits(hub, library):
    """Give the hub an old and a new commit, and return the hash of each one's weights."""
    hub.commits[NEW] = hub.folder.with_name("new")
    for folder in hub.folder, hub.commits[NEW]:
        WRITERS[library](folder)
    return [load_model(f"{library}:{x}").weights_hash() for x in (hub.folder, hub.commits[NEW])]


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("library", WRITERS)
def test_all_files_come_from_one_commit_though_main_moves_meanwhile(hub, library, is_mirror):
    old, new = two_commits(hub, library)
    hub.moves, hub.is_mirror = {"main": NEW, "v1": OLD}, is_mirror
    for revision, expected in ("", (OLD, old)), ("", (NEW, new)), ("@v1", (OLD, old)):
        model = load_model(f"{library}:owner/net{revision}")
        assert (model.commit, model.weights_hash()) == expected


@pytest.mark.parametrize(
    ("library", "name"),
    [("timm", "test_resnet"), ("diffusers", "owner/net"), ("transformers", "owner/net")],
)
def test_a_store_keeps_to_its_commit_until_it_is_overwritten(hub, tmp_path, library, name):
    old, new = two_commits(hub, library)
    name, source, out = f"{library}:{name}", tmp_path / "in", tmp_path / "out"
    source.mkdir()

    def run(model, **options):
        np.save(source / f"{len(list(source.iterdir()))}.npy", PHOTOS[:1])
        manifest = extract(source, model, out, size=56, quiet=True, **options).manifest
        return *map(manifest["model"].get, ("name", "commit")), manifest["recipe"]["model"][
            "weights"
        ]

    assert run(load_model(name)) == (name, OLD, old)
    hub.refs["main"] = NEW
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    assert run(name) == (name, OLD, old)
    assert all(verify(out, model=model)[-1].startswith("Sample: ") for model in (None, name))
    with pytest.raises(PylatentError, match=f"was made with weights {old}, not {new}"):
        run(f"{name}@main")
    assert run(name, overwrite=True) == (name, NEW, new)


def test_a_store_without_a_commit_resumes_and_gets_one(hub, tmp_path):
    timm_folder(hub.folder)
    np.save(source := tmp_path / "photos.npy", PHOTOS)
    (model := load_model("timm:owner/net")).commit = None
    assert "commit" not in extract(source, model, tmp_path / "out", quiet=True).manifest["model"]
    manifest = extract(source, "timm:owner/net", tmp_path / "out", quiet=True).manifest
    assert (manifest["model"]["commit"], manifest["runs"][-1]["frames_encoded"]) == (OLD, 0)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_one_file_loads_with_the_configs_beside_it(hub, library):
    WRITERS[library](folder := hub.folder / "runs")
    expected = load_model(f"{library}:{folder}")
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    for place in folder, "owner/net/runs":
        model = load_model(f"{library}:{place}/tuned.safetensors")
        assert (model.recipe(), model.input) == (expected.recipe(), expected.input)
        assert absolute_name(model) == f"{library}:{place}/tuned.safetensors"
