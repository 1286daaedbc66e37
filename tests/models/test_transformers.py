"""transformers' encoders, against transformers itself with its Pillow processors."""

import json
import logging
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as tf
from helpers import relative_error
from PIL import Image
from test_hubs import PHOTOS, needs_hub, timm_folder

from pylatent import PylatentError, extract, load_model, verify
from pylatent.models.inference.prepare import FUSED, prepare_for_cpu

# Some have an odd excess, where flooring the crop's offset differs from rounding it.
IMAGES = [
    Image.fromarray(photo[:height, :width])
    for photo, (height, width) in zip([*PHOTOS] * 2, [(201, 256), (150, 97), (90, 133), (60, 65)])  # noqa: B905
]
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = SMALL | {"image_size": 32, "patch_size": 8, "intermediate_size": 24}
TEXT = SMALL | {"intermediate_size": 8, "vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
TOWERS = {"vision_config": VISION, "text_config": TEXT}
DINO = SMALL | {"image_size": 56, "patch_size": 14}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
BIT = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 33}, "crop_size": 28}
CLIP = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32}
SIGLIP = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32}


def class_token(output, registers=0):
    return output.last_hidden_state[:, 0], output.last_hidden_state[:, 1 + registers :]


def pooled(output, first_patch):
    return output.pooler_output, output.last_hidden_state[:, first_patch:]


def feature_map(output):
    return output.pooler_output[..., 0, 0], output.last_hidden_state.permute(0, 2, 3, 1).flatten(
        1, 2
    )


ANY_SIZE = {"interpolate_pos_encoding": True}
# A class, its config, its processor's, and its features and patches.
CASES = {
    "Dinov2Model": (DINO, BIT, lambda net, x: class_token(net(x))),
    "Dinov2ForImageClassification": (
        DINO | {"use_swiglu_ffn": True}, BIT, lambda net, x: class_token(net.dinov2(x)),
    ),
    "Dinov2WithRegistersModel": (
        DINO | {"num_register_tokens": 3}, BIT, lambda net, x: class_token(net(x), 3),
    ),
    "ViTModel": (VISION, {"size": 32}, lambda net, x: class_token(net(x, **ANY_SIZE))),
    "ViTForImageClassification": (VISION, {"size": 32}, lambda net, x: class_token(net.vit(x))),
    "CLIPModel": (
        TOWERS | {"projection_dim": 12}, CLIP,
        lambda net, x: pooled(net.get_image_features(x, **ANY_SIZE), 1),
    ),
    "CLIPVisionModelWithProjection": (
        VISION | {"projection_dim": 12}, CLIP,
        lambda net, x: (net(x).image_embeds, net(x).last_hidden_state[:, 1:]),
    ),
    "CLIPForImageClassification": (TOWERS, CLIP, lambda net, x: pooled(net.vision_model(x), 1)),
    "SiglipModel": (
        TOWERS, SIGLIP, lambda net, x: pooled(net.get_image_features(x, **ANY_SIZE), 0),
    ),
    "SiglipVisionModel": (VISION, SIGLIP, lambda net, x: pooled(net(x), 0)),
    "ResNetForImageClassification": (RESNET, CONVNEXT, lambda net, x: feature_map(net.resnet(x))),
}  # fmt: skip


def saved(folder, name="Dinov2Model", processor=None, **options):
    """Save a random network, and return a function from its input to its features and patches."""
    config, usual, outputs = CASES[name]
    kind = getattr(tf, name)
    network = kind(kind.config_class(**config)).eval()
    for weight in network.parameters():
        weight.data += torch.randn_like(weight) / 10
    network.save_pretrained(folder, **options)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor or usual))
    return torch.no_grad()(lambda x: outputs(network, x))


def processed(folder, images=IMAGES, **options):
    processor = tf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return processor(images, return_tensors="pt", **options).pixel_values.float()


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_checkpoint_gives_transformers_features_and_patches(tmp_path, capfd, name):
    features, patches = saved(tmp_path, name)(processed(tmp_path))
    capfd.readouterr()
    model = load_model(f"transformers:{tmp_path}")
    assert capfd.readouterr().err == ""
    assert (tf.logging.get_verbosity(), tf.logging.is_progress_bar_enabled()) == (
        logging.WARNING, True,
    )  # fmt: skip
    assert len(model.notes) == (name == "CLIPForImageClassification")
    assert list(latents := model.encode(IMAGES)) == ["features"]
    assert relative_error(latents["features"], features) < 1e-5
    assert relative_error(model.with_outputs("patches").encode(IMAGES)["patches"], patches) < 1e-5
    prepared = prepare_for_cpu(model)
    assert "one at a time" not in " ".join(prepared.fallbacks)
    assert (prepared.name == FUSED) == name.startswith("ResNet")


@pytest.mark.parametrize(
    "processor",
    [
        BIT | {"size": {"shortest_edge": 51}},  # 28 / (28 / 51) is 50.99...
        BIT | {"size": {"height": 32, "width": 32}, "resample": 1, "do_normalize": False},
        BIT | {"do_rescale": False, "image_mean": 128, "image_std": 64},
        {"image_processor_type": "DeiTImageProcessor", "size": 32, "crop_size": 28},
        {"image_processor_type": "ViTImageProcessorFast", "size": {"height": 28, "width": 42}},
        CONVNEXT | {"size": 28, "crop_pct": 0.9},
        CONVNEXT | {"size": 392},
    ],
)
def test_the_processors_config_decides_the_pixels(tmp_path, processor):
    features, _ = saved(tmp_path, processor=processor)(processed(tmp_path))
    latents = load_model(f"transformers:{tmp_path}").encode(IMAGES)
    assert relative_error(latents["features"], features) < 1e-5


def test_a_whole_processors_config_comes_first(tmp_path):
    network = saved(tmp_path, max_shard_size="10KB")
    nested = {"image_processor": BIT | {"crop_size": 14}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    model = load_model(f"transformers:{tmp_path}")
    assert len(model.weights_files) > 1
    assert relative_error(model.encode(IMAGES)["features"], network(processed(tmp_path))[0]) < 1e-5


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "is a DonutImageProcessor"),
        ({"do_center_crop": False}, "shortest_edge.* no centre crop"),
        ({"size": {"shortest_edge": 33, "longest_edge": 50}}, "longest_edge"),
        ({"crop_size": 42}, "crop_size=42"),
        ({"crop_size": {"height": 28, "width": 14}}, "crop_size"),
        ({"size": {"height": 31, "width": 31}}, "size=.*31"),
        ({"do_resize": False}, "do_resize=False"),
        ({"do_pad": True}, "do_pad=True"),
    ],
)
def test_a_processor_that_cannot_be_matched_is_refused_by_name(tmp_path, changes, problem):
    saved(tmp_path, processor=BIT | changes)
    with pytest.raises(PylatentError, match=f"its image processor .*{problem}.*wrap_module"):
        load_model(f"transformers:{tmp_path}")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"num_hidden_layers": 3}, r"missing keys: .*layer\.2"),
        ({"num_hidden_layers": 1}, r"unexpected keys: .*layer\.1"),
        ({"mlp_ratio": 2}, "keys of the wrong shape: .*fc1"),
        ({"model_type": "bert"}, "its model_type is bert"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, changes, problem):
    saved(tmp_path)
    edit_config(tmp_path, **changes, out_features=None, out_indices=None, stage_names=None)
    with pytest.raises(PylatentError, match=problem):
        load_model(f"transformers:{tmp_path}")


def test_a_missing_projection_or_processor_and_pickled_weights_are_refused(tmp_path):
    saved(tmp_path, "CLIPModel")
    state = safetensors.torch.load((file := tmp_path / "model.safetensors").read_bytes())
    del state["visual_projection.weight"]
    safetensors.torch.save_file(state, file)
    with pytest.raises(PylatentError, match=r"missing keys: .*visual_projection"):
        load_model(f"transformers:{tmp_path}")
    file.unlink()
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(PylatentError, match="pickled weights are never loaded"):
        load_model(f"transformers:{tmp_path}")
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(PylatentError, match=r"no preprocessor_config\.json"):
        load_model(f"transformers:{tmp_path}")


def test_a_config_can_choose_neither_code_nor_other_files_nor_hooks(tmp_path):
    features, _ = saved(tmp_path)(processed(tmp_path))
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit_config(
        tmp_path, auto_map={"AutoModel": "own.Model", "AutoConfig": "own.Config"},
        attn_implementation="eager", transformers_weights="other.bin", output_hidden_states=True,
        return_dict=False, dtype="float16",
    )  # fmt: skip
    model = load_model(f"transformers:{tmp_path}")
    assert "its own code was not run" in model.notes[0]
    assert model.network.config._attn_implementation == "sdpa"
    assert relative_error(model.encode(IMAGES)["features"], features) < 1e-5
    assert "one at a time" not in " ".join(prepare_for_cpu(model).fallbacks)


@pytest.mark.parametrize("name", ["Dinov2Model", "ViTModel", "CLIPModel", "SiglipModel"])
def test_buckets_are_whole_patches_and_give_transformers_latents(tmp_path, name):
    network, model = saved(tmp_path / "net", name), f"transformers:{tmp_path}/net"
    (tmp_path / "in").mkdir()
    sizes = [(112, 112), (56, 224), (224, 56)]  # each is a bucket, so it is not resized
    images = [IMAGES[0].resize(size) for size in sizes]
    for number, image in enumerate(images):
        image.save(tmp_path / f"in/{number}.png")
    step = None if name == "Dinov2Model" else 56
    store = extract(
        tmp_path / "in", model, tmp_path / "out", fit="buckets", size=112, bucket_step=step,
        fields=["features", "patches"], quiet=True,
    )  # fmt: skip
    for row, image in enumerate(images):
        x = processed(tmp_path / "net", [image], do_resize=False, do_center_crop=False)
        for field, expected in zip(("features", "patches"), network(x), strict=True):
            assert relative_error(store[field][row], expected[0]) < 1e-5
    assert verify(store)[-1].startswith("Sample: 3 rows")
    with pytest.raises(PylatentError, match=r"`size='110x110'`: .*multiple of .*such as 112"):
        load_model(model).fitted(110)


@needs_hub
@pytest.mark.skipif(not os.environ.get("PYLATENT_TEST_DATA"), reason="it needs real photos")
def test_dinov2_from_the_hub_on_photos():
    files = sorted(Path(os.environ["PYLATENT_TEST_DATA"], "photos").glob("*.jpg"))[:4]
    model = load_model(f"transformers:{(name := 'facebook/dinov2-small')}")
    network = tf.AutoModel.from_pretrained(model.file.parent, use_kernels=False)
    with torch.no_grad():
        expected = network(processed(name, [Image.open(file) for file in files])).pooler_output
    assert (model.encode(files)["features"] - expected).abs().max() < 1e-4


def test_another_librarys_folder_is_refused_with_the_prefix_to_try(tmp_path):
    saved(tmp_path / "a")
    with pytest.raises(PylatentError, match="Try the prefix transformers:"):
        load_model(f"timm:{tmp_path}/a")
    with pytest.raises(PylatentError, match="Try the prefix timm:"):
        load_model(f"transformers:{timm_folder(tmp_path / 'b')}")
