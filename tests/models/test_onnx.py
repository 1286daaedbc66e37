import json

import numpy as np
import onnxruntime
import pytest
import torch
import typer
from helpers import EXAMPLES, REFERENCE, example_latents, random_images, relative_error
from reference.weights import stand_in_state, stand_in_tensor
from typer.testing import CliRunner

from pylatent import PylatentError, load_model
from pylatent.cli.onnx import onnx
from pylatent.models import export_onnx, wrap_module


def run(file, **inputs):
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def test_the_command_writes_a_pair_that_takes_any_batch_size(tmp_path, vae):
    app = typer.Typer()
    app.command()(onnx)
    result = CliRunner().invoke(app, [str(EXAMPLES / "vae"), "--out", str(tmp_path / "new")])
    assert result.exit_code == 0, result.exception
    encoder, decoder = (tmp_path / f"new/{part}.onnx" for part in ("encoder", "decoder"))
    assert result.output == f"Wrote {encoder}\nWrote {decoder}\n"
    for count in 1, 5:
        frames = random_images(count, 64, 64, 3)
        latents = run(encoder, images=frames.transpose(0, 3, 1, 2) / np.float32(255))
        for name, expected in example_latents(frames).items():
            assert relative_error(latents[name], expected) < 1e-5
        images = run(decoder, mu=latents["mu"])["images"]
        assert relative_error(images, vae.decode(latents["mu"])) < 1e-5
    about = onnxruntime.InferenceSession(encoder).get_modelmeta().custom_metadata_map["pylatent"]
    assert json.loads(about)["weights"] == vae.weights_hash()
    assert b"onnx_export.py" not in encoder.read_bytes()


def test_a_mid_level_pair_takes_bytes_and_decodes_what_is_not_normalised(tmp_path):
    torch.save(stand_in_state(REFERENCE / "fcn5.json"), tmp_path / "fcn5.pth")
    shapes = {"fc0.weight": [2048, 2048], "fc2.weight": [63, 2048], "fc2.bias": [63]}
    shapes |= {f"bn0.{key}": [2048] for key in ("running_mean", "running_var", "weight", "bias")}
    torch.save({k: stand_in_tensor(k, shape) for k, shape in shapes.items()}, tmp_path / "scene")
    model = load_model(tmp_path / "fcn5.pth", decoder=tmp_path / "scene")
    encoder, decoder = export_onnx(model, tmp_path, uint8=True)
    photos = np.load(REFERENCE / "images.npz")["photos"]
    latents = run(encoder, images=photos[:1])
    expected = np.load(REFERENCE / "fcn5.npz")["features"][:1]
    assert relative_error(latents["features"], expected) < 1e-4
    logits = run(decoder, unnormalized=latents["unnormalized"])["output"]
    assert relative_error(logits, model.reconstruct(photos[:1])) < 1e-4


def test_bytes_are_scaled_and_ordered_as_encode_does_it(tmp_path):
    mean, std = (0.1, 0.2, 0.3), (1, 2, 3)
    model = wrap_module(torch.nn.Flatten(), (2, 4), mean=mean, std=std, channel_order="bgr")
    (encoder,) = export_onnx(model, tmp_path, uint8=True, max_value=7)
    frames = random_images(3, 2, 4, 3) % 8
    expected = ((frames[..., ::-1] / 7 - mean) / std).transpose(0, 3, 1, 2).reshape(3, -1)
    assert relative_error(run(encoder, images=frames)["features"], expected) < 1e-6

    (tmp_path / "decoder.onnx").touch()
    with pytest.raises(PylatentError, match=r"decoder\.onnx: is another model's"):
        export_onnx(model, tmp_path)


class Share(torch.nn.Module):
    """Divides as the attention of Sana's VAE does."""

    def forward(self, x):
        return x / (x + 1e-15)


def test_a_tiny_constant_still_guards_a_division_by_zero(tmp_path):
    (encoder,) = export_onnx(wrap_module(Share(), (1, 2), channels=1), tmp_path)
    shares = run(encoder, images=np.float32([[[[0, 0.5]]]]))["features"]
    assert shares.flatten().tolist() == [0, 1]
