"""The README and the guides run as written, and give what other libraries give."""

import os
import shutil
import string
from pathlib import Path

import datasets
import diffusers
import numpy as np
import pytest
import timm
import torch
import transformers
from episode_sources import write_lerobot
from helpers import EXAMPLES, REFERENCE, ROOT, assert_same_array, example_latents, relative_error
from pages import run_page
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

import pylatent

RESNET, SD_VAE, DINO = "resnet18.a1_in1k", "stabilityai/sd-vae-ft-mse", "facebook/dinov2-small"
HUB = pytest.param(
    True,
    id="hub",
    marks=pytest.mark.skipif(
        not os.environ.get("PYLATENT_TEST_HUB"), reason="PYLATENT_TEST_HUB is not set"
    ),
)
with_and_without_hub = pytest.mark.parametrize("hub", [pytest.param(False, id="stand-in"), HUB])


@pytest.fixture(autouse=True)
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def write_photos(folder, count, seed=0):
    """Write `count` crops of one photo into cat/, and as many of another into dog/."""
    random = np.random.default_rng(seed)
    for name, photo in zip(
        ("cat", "dog"), np.load(REFERENCE / "images.npz")["photos"], strict=True
    ):
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            top, left = random.integers(0, 64, 2)
            crop = photo[top : top + 160, left : left + 192]
            Image.fromarray(crop).save(Path(folder, name, f"{number}.jpg"))


def write_splits():
    write_photos("photos/train", 4)
    write_photos("photos/val", 2, seed=1)


def read_folder(folder, transform):
    """Return the images, labels and relative paths that torchvision finds."""
    data = ImageFolder(folder, transform)
    paths = [Path(path).relative_to("photos").as_posix() for path, _ in data.samples]
    return torch.stack([image for image, _ in data]), torch.tensor(data.targets), paths


def timm_model(hub):
    """Return the name of ResNet-18 or a stand-in, and timm's own network and transform for it."""
    if not hub:
        timm.models.save_for_hf(timm.create_model("test_resnet"), "net", safe_serialization=True)
    name = RESNET if hub else "local-dir:net"
    network = timm.create_model(name, pretrained=True, num_classes=0).eval().requires_grad_(False)
    return name, network, timm.data.create_transform(**timm.data.resolve_model_data_config(network))


def test_every_guide_is_run_here():
    source = Path(__file__).read_text("utf-8")
    guides = [path.relative_to(ROOT).as_posix() for path in (ROOT / "docs/guides").iterdir()]
    assert [guide for guide in guides if f'"{guide}"' not in source] == []


def test_the_readme():
    shutil.copytree(ROOT / "docs", "docs")
    write_photos("photos", 2)
    name, network, transform = timm_model(hub=False)
    result = run_page("README.md", {RESNET: name})
    assert set(result.statuses) == {0}, result.outputs

    images, labels, paths = read_folder("photos", transform)
    store = pylatent.open_store("features")
    assert relative_error(store["features"][:], network(images)) < 2e-5
    assert (store["labels"][:].tolist(), list(store.ids)) == (labels.tolist(), paths)
    frames = np.concatenate([np.load(f"examples/rollouts/000{n}.npz")["sx"] for n in (0, 1)])
    assert relative_error(result.variables["mu"], example_latents(frames)["mu"]) < 1e-5


@with_and_without_hub
def test_photo_embeddings(hub):
    write_splits()
    name, network, transform = timm_model(hub)
    result = run_page("docs/guides/photo-embeddings.md", {RESNET: name})
    assert result.statuses == [0, 0], result.outputs

    page, features, paths = result.variables, {}, {}
    for split in "train", "val":
        images, labels, paths[split] = read_folder(f"photos/{split}", transform)
        features[split] = network(images)
        assert relative_error(page[split]["features"][:], features[split]) < 2e-5
        assert torch.equal(page[f"y_{split}"], labels)
    similarity = torch.cosine_similarity(features["train"], features["val"][:1])
    assert page["neighbours"] == [paths["train"][row] for row in similarity.topk(3).indices]
    assert (page["classes"], page["predicted"].tolist()) == (["cat", "dog"], [0, 0, 1, 1])


def tiny_vae():
    network = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[8] * 4,
        norm_num_groups=4,
        scaling_factor=0.36,
        shift_factor=0.11,
    )
    network.save_pretrained("vae")
    return network.eval().requires_grad_(False)


def posterior_of(network, pixels):
    return network.encode(
        torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2) / 127.5 - 1
    ).latent_dist


def save_tiny_sdxl(vae):
    """Save a pipeline of SDXL's class and conditioning, whose tokenizer knows only letters."""
    letters = [*string.ascii_lowercase, *(f"{x}</w>" for x in string.ascii_lowercase)]
    words = {word: n for n, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    tokenizer = transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=16)
    text = transformers.CLIPTextConfig(
        vocab_size=len(words), hidden_size=8, intermediate_size=8, projection_dim=8,
        num_hidden_layers=2, num_attention_heads=1, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=[8], down_block_types=["CrossAttnDownBlock2D"], norm_num_groups=4,
        up_block_types=["CrossAttnUpBlock2D"], layers_per_block=1, cross_attention_dim=16,
        attention_head_dim=2, addition_embed_type="text_time", addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=8 + 6 * 4,
    )  # fmt: skip
    encoders = transformers.CLIPTextModel(text), transformers.CLIPTextModelWithProjection(text)
    parts = vae, *encoders, tokenizer, tokenizer, unet, diffusers.EulerDiscreteScheduler()
    diffusers.StableDiffusionXLPipeline(*parts).save_pretrained("sdxl")
    return unet


def test_text_to_image():
    write_photos("photos", 2)
    for path in sorted(Path("photos").glob("*/*.jpg")):
        path.with_suffix(".txt").write_text(f"a {path.parent.name}, number {path.stem}\n")
        if path.stem == "1":
            with Image.open(path) as image:
                image.resize((96, 200)).save(path)
    before = save_tiny_sdxl(vae := tiny_vae()).conv_out.weight
    changes = {
        "stabilityai/sdxl-vae": "./vae",
        "stabilityai/stable-diffusion-xl-base-1.0": "sdxl",
        "--size 1024": "--size 64 --bucket-step 16",
    }
    result = run_page("docs/guides/text-to-image.md", changes)
    assert result.statuses == [0, 0], result.outputs

    # For each size of photo: what it is resized to, and the box that is kept.
    fits = {(192, 160): ((77, 64), (6, 0, 70, 64)), (96, 200): ((48, 100), (0, 10, 48, 90))}
    page, store = result.variables, result.variables["store"]
    for row, name in enumerate(store.ids):
        with Image.open(f"photos/{name}") as image:
            size, box = fits[image.size]
            pixels = image.resize(size, Image.Resampling.LANCZOS).crop(box)
        assert relative_error(store["mu"][row], posterior_of(vae, [pixels]).mean[0]) < 1e-4
        assert store["caption"][row] == f"a {name[:3]}, number {name[4]}"
    last = [160, 192, 0, 6, 64, 64] if page["z"].shape[2] == 8 else [200, 96, 10, 0, 80, 48]
    assert page["sizes"].tolist() == [last] * 2
    assert page["loss"].isfinite()
    assert not torch.equal(page["unet"].conv_out.weight, before)


@with_and_without_hub
@pytest.mark.filterwarnings("ignore:.*local_dir_use_symlinks")  # diffusers' own download
def test_dit(hub):
    write_photos("imagenet/train", 1)
    if hub:
        vae = diffusers.AutoencoderKL.from_pretrained(SD_VAE, low_cpu_mem_usage=False)
    vae = vae.eval().requires_grad_(False) if hub else tiny_vae()
    # At the guide's size, the real VAE takes seconds for each image.
    changes = {SD_VAE: SD_VAE if hub else "./vae", "--size 256": "--size 32"}
    changes["num_layers=28, sample_size=32"] = "2, 8, num_layers=1, sample_size=4"
    result = run_page("docs/guides/dit.md", changes)
    assert result.statuses == [0], result.outputs

    page, crops = result.variables, []
    for name in "cat", "dog":
        with Image.open(f"imagenet/train/{name}/0.jpg") as image:
            small = image.resize((96, 80), Image.Resampling.BOX).resize(
                (48, 40), Image.Resampling.BOX
            )
        crops.append(np.asarray(small.resize((38, 32), Image.Resampling.BICUBIC))[:, 3:35])
    posteriors = [posterior_of(vae, pixels) for pixels in (crops, np.flip(crops, 2))]
    mu = torch.stack([posterior.mean for posterior in posteriors], dim=1)
    std = torch.stack([posterior.std for posterior in posteriors], dim=1)
    assert page["store"]["mu"].dtype == np.float16
    assert relative_error(page["store"]["mu"][:], mu) < 1e-3

    # Each class has one photo, so the labels give the order of the shuffled batch.
    z = page["z"] / vae.config.scaling_factor + (vae.config.shift_factor or 0)
    mu, std = mu[page["labels"]], std[page["labels"]]
    is_near = (z[:, None] - mu).abs() < 5 * std + mu.abs() / 1024
    assert is_near.flatten(2).all(2).any(1).all()
    assert page["loss"].isfinite()
    pictures = (vae.decode(z).sample / 2 + 0.5).clamp(0, 1)
    assert relative_error(page["pictures"], pictures) < 1e-4


@with_and_without_hub
def test_image_search(hub):
    write_photos("photos", 3)
    paths = [str(path) for path in sorted(Path("photos").glob("*/*.jpg"))]
    shutil.move(paths.pop(), "query.jpg")
    images = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]
    table = datasets.Dataset.from_dict({"image": images, "text": paths})
    table.cast_column("image", datasets.Image()).to_parquet("dataset/train-00000-of-00001.parquet")
    name = DINO if hub else "./dino"
    if not hub:
        config = transformers.Dinov2Config(hidden_size=24, num_hidden_layers=1)
        transformers.Dinov2Model(config).save_pretrained(name)
        transformers.BitImageProcessor().save_pretrained(name)
    result = run_page("docs/guides/image-search.md", {DINO: name})
    assert result.statuses == [0, 0], result.outputs

    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    network = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    inputs = processor([default_loader(x) for x in [*paths, "query.jpg"]], return_tensors="pt")
    *features, query = torch.nn.functional.normalize(network(**inputs).pooler_output)
    page, similarity = result.variables, torch.stack(features) @ query
    assert relative_error(page["features"], torch.stack(features)) < 1e-4
    assert relative_error(page["similarity"], similarity) < 1e-4
    assert page["store"]["caption"][:].tolist() == paths
    assert not hub or page["nearest"].tolist() == similarity.topk(3).indices.tolist()


# Box2D's and pygame's warnings. As an error, the first crashes Python.
@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__", "ignore:.*pkg_resources")
def test_world_model(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    result = run_page("docs/guides/world-model.md")
    assert result.statuses == [0, 0, 0], result.outputs

    page, episode = result.variables, np.load("examples/rollouts/0001.npz")
    windows = page["windows"]
    assert len(windows) == (160 - 15) + (96 - 15)
    last = windows[len(windows) - 1]
    assert relative_error(last["mu"], example_latents(episode["sx"][-16:])["mu"]) < 1e-5
    assert_same_array(last["actions"].numpy(), episode["ax"][-16:])
    # The model has learnt more than to repeat the current frame.
    assert page["loss"] < 0.9 * page["z"].diff(dim=1).square().mean()

    (recorded,) = pylatent.open_store("my-latents").windows(40)[:]["actions"]
    assert_same_array(recorded.numpy(), np.array(page["actions"]))


def test_large_job():
    write_photos("crawl", 3)
    Path("crawl/dog/cut.jpg").write_bytes(Path("crawl/dog/0.jpg").read_bytes()[:2000])
    Path("crawl/notes.txt").write_text("Collected in May.")
    Image.new("L", (192, 160)).save("crawl/cat/1-mask.png")
    shutil.copy("crawl/dog/1.jpg", "new.jpg")
    result = run_page("docs/guides/large-job.md")
    assert result.statuses == [0, 1, 0, 0, 0, 0], result.outputs

    page = result.variables
    ids = ["cat/1.jpg", "cat/2.jpg", "dog/0.jpg", "dog/1.jpg", "dog/2.jpg", "dog/new.jpg"]
    assert (list(page["store"].ids), list(page["failed"])) == (ids, ["dog/cut.jpg"])
    examples = sorted(name for reason in page["ignored"].values() for name in reason["examples"])
    assert examples == ["cat/1-mask.png", "notes.txt"]
    assert [run["frames_encoded"] for run in page["store"].manifest["runs"]] == [6, 0, 1]
    resized = [Image.open(f"crawl/{path}").resize((64, 64), Image.BILINEAR) for path in ids]
    expected = example_latents(np.stack(resized))["mu"]
    assert relative_error(page["store"]["mu"][:], expected) < 1e-5
    assert relative_error(page["mu"], expected[-1]) < 1e-5


def test_training_loader():
    write_splits()
    page = run_page("docs/guides/training-loader.md").variables
    assert page["correct"] == 4

    steps = transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)
    images, labels, _ = read_folder("photos/val", transforms.Compose(steps))
    ((x, y),) = page["val_loader"]
    assert relative_error(x, images) < 1e-6
    assert torch.equal(y, labels)
    ((resumed, _),), ((uninterrupted, _),) = page["resumed"], page["train_loader"]
    assert torch.equal(resumed, uninterrupted)
    assert not torch.equal(resumed, page["x"])

    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise
    ((x, _),) = page["evaluation"]
    assert relative_error(x, read_folder("photos/val", transforms.Compose(steps))[0]) < 1e-6


def test_the_robot_guide(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    write_lerobot("my-robot-dataset", "v3.0", (40, 40, 30), {"observation.images.top": "video"})
    result = run_page("docs/guides/robot-dynamics.md")
    found = result.variables
    assert result.statuses == [0, 0]
    assert (len(found["training"]), len(found["validation"])) == (42, 11)
    assert found["loss_of"](found["training"][:]) < 0.9
    saved = np.load("my-rollouts/0.npz")
    assert_same_array(found["window"]["state"].numpy(), saved["state"][:4])
    assert_same_array(found["window"]["actions"].numpy(), saved["actions"][:4])
