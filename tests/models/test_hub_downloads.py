"""What is fetched from the Hugging Face hub, by its real client from a local server."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
from huggingface_hub import constants, hf_hub_download
from test_hubs import assert_equals_diffusers, timm_folder, vae_folder

from pylatent import PylatentError, load_model


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.split("/", 5)[5]  # after /OWNER/NAME/resolve/REVISION/
        self.server.asked.append(name)
        if self.server.is_down:
            return None  # the connection closes unanswered
        file = self.server.folder / name
        data = file.read_bytes() if file.exists() else b""
        self.send_response(200 if data else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", len(data))
        if not data:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub whose every repository is `folder`, with an empty cache. `asked` lists its requests."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.is_down = tmp_path / "hub", [], False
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
