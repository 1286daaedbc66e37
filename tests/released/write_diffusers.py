"""Writes diffusers.tar.xz, working in the folder that is named. See README.md."""

import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import diffusers
import torch

import pylatent


def main(home):
    torch.manual_seed(0)
    sizes = {"block_out_channels": [2], "norm_num_groups": 1, "latent_channels": 2}
    network = diffusers.AutoencoderKL(**sizes, sample_size=4, mid_block_add_attention=False)
    network.save_pretrained(home / "vae")
    with suppress(pylatent.PylatentError):
        pylatent.extract(home / "sources/unfinished", f"diffusers:{home}/vae", home / "stores/vae")

    def anonymous(info):
        return info.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(Path(__file__).with_name("diffusers.tar.xz"), "w:xz") as archive:
        for name in "vae", "stores/vae":
            archive.add(home / name, name, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
