"""A tiny autoencoder with a diffusion model's scaling, and photos of several shapes for it."""

import torch
from helpers import random_images
from PIL import Image

from pylatent.models.base import Autoencoder, InputSpec

SIZES = [(40, 91), (64, 64), (100, 50), (33, 31), (70, 52)]
BUCKETS = {"fit": "buckets", "size": 32, "bucket_step": 8}
MEAN, STD, SHIFT, SCALE = [0.1, 0.2, 0.3], [2.0, 0.5, 4.0], 0.25, 1.5


class Pooler(Autoencoder):
    """Its mu is the image at a quarter of the size, times its one weight."""

    records_crops, latent_shape = True, (3, "H", "W")

    def __init__(self, gain=1.0, logvar=-4.0, **scaling):
        super().__init__()
        self.input, self.logvar = InputSpec(32, 32, 3, fit="resize-crop"), logvar
        self.gain = torch.nn.Parameter(torch.tensor(gain))
        self.scaling = {"latents_mean": MEAN, "latents_std": STD}
        self.scaling |= {"latent_shift": SHIFT, "latent_scale": SCALE} | scaling
        self.freeze()

    def forward(self, x):
        mu = torch.nn.functional.avg_pool2d(x, 4) * self.gain
        return {"mu": mu} | ({} if self.logvar is None else {"logvar": mu * 0 + self.logvar})

    def images_from(self, z):
        return torch.nn.functional.interpolate(z / self.gain, scale_factor=4)

    def recipe(self):
        return super().recipe() | self.scaling


def write_photos(folder, count=23):
    for number in range(count):
        (file := folder / "bc"[number // 12] / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(random_images(*SIZES[number % 5], 3, seed=number)).save(file)
        file.with_suffix(".txt").write_text(f"photo № {number}")
    return folder
