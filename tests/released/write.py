"""Writes fixtures.tar.xz, working in the folder that is named. See README.md."""

import sys
import tarfile
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import numpy as np
import torch
from helpers import random_images, write_episode
from sources import encoded, tar, write_files
from torch import nn

import pylatent


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x):
        return x.mean((2, 3)) * self.gain


def sparse_init(weight, **_):
    with torch.no_grad():
        weight.zero_()
        some = weight[:6, :96]
        some.normal_(0, (2 / some[0].numel()) ** 0.5)


def image(seed, channels=3):
    return encoded(random_images(8, 8, channels, seed=seed))


def write_sources(home):
    write_episode(home / "episodes/0.npz", 3, 0, "zhoubin", 16)
    write_episode(home / "episodes/thread_0/rollout_0.npz", 4, 1, "ctallec", 16)
    write_episode(home / "episodes/z.npz", 5, 2, "hardmaru", 16)
    write_episode(home / "usual-names/0.npz", 4, 3, "ctallec", 16, actions=np.arange(4))
    (home / "dreamer").mkdir()
    frames = random_images(4, 16, 16, 3)
    np.savez(home / "dreamer/0.npz", image=frames, action=np.arange(4), reward=np.arange(4.0))
    images = {"cat/1.png": image(1), "cat/2.png": image(2, 4), "dog/1.png": image(3)}
    write_files(home / "images", images)
    write_files(home / "unfinished", {"1.png": image(4), "2.png": b"damaged", "3.png": image(5)})
    first = tar({"a.png": image(6), "a.cls": b"1", "b.png": image(7), "b.cls": b"0"})
    second = tar({"c.png": image(8), "c.cls": b"2", "c.txt": b"a caption"})
    write_files(home / "tars", {"0.tar": first, "1.tar.gz": second})
    misread = {
        "0.tar": tar({"22.05.png": image(9), "22.05.cls": b"1"}),
        "1.tar": tar({"a.png": image(10), "b.image": image(11)}),
        "2.tar": tar({"c.png": image(12)}),
    }
    write_files(home / "misread-tars", misread)


def main(home):
    sources, stores = home / "sources", home / "stores"
    write_sources(sources)
    nn.init.kaiming_uniform_, nn.init.uniform_ = sparse_init, lambda bias, *_: nn.init.zeros_(bias)
    torch.manual_seed(0)
    model = pylatent.models.BurgessVAE(latent_size=3, channels=3, size=32).fitted(fit="crop")
    pylatent.save_model(model, home / "model", {"note": "a fixture"})
    for name in "episodes", "usual-names", "dreamer", "tars", "misread-tars", "unfinished":
        with suppress(pylatent.PylatentError):
            pylatent.extract(sources / name, home / "model", stores / name)
    pylatent.extract(sources / "images", home / "model", stores / "images", views="mirror,cutout")
    pylatent.extract(sources / "images", pylatent.wrap_module(Pooling(), 8), stores / "wrapped")
    pylatent.train(sources / "episodes", home / "training", latent_size=3, epochs=2, validation=0)

    def anonymous(info):
        return info.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(Path(__file__).with_name("fixtures.tar.xz"), "w:xz") as archive:
        for entry in sorted(home.iterdir()):
            archive.add(entry, entry.name, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
