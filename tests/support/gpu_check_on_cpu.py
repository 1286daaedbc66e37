"""A program that runs the GPU check on the CPU, with tiny benchmarks and steps that go wrong."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import arrays, networks, photos, runner
from benchmarks.gpu.cases import Case
from benchmarks.harness.contest import EAGER
from benchmarks.harness.record import load, new_section


def tiny(device, function, *arguments):
    torch.set_num_threads(1)
    arrays.SHAPES, arrays.BACKENDS = [(2, 8, 8, 3)], ["cpu"]
    photos.TINTS, photos.FILES_PER_CORE = photos.TINTS[:3], 6
    photos.NETWORKS["ResNet"] = partial(networks.resnet_50, 32, (1,))
    photos.NETWORKS["VAE"] = partial(networks.stable_diffusion_vae, 16, (32, 32))
    networks.StandIn.batch_size_on = lambda model, device: 2
    return function(device, *arguments)


def raises(device, out):
    raise ValueError(f"saved so far: {', '.join(load(out)['gpu']['tables'])}")


def crashes(device):
    os._exit(3)


def hangs(device, pid_file):
    subprocess.run(["sh", "-c", f"echo $$ > {pid_file}; echo waiting; exec sleep 60"])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    cases = [
        Case("kernels", 120, tiny, arrays.kernels, [EAGER], 1),
        Case("raises", 120, raises, folder / "gpu.json"),
        Case("crashes", 120, crashes),
        Case("hangs", 1, hangs, folder / "pid"),
        Case("fp32", 120, tiny, photos.beside_the_script, "ResNet", "fp32"),
        Case("bf16", 120, tiny, photos.beside_the_script, "VAE", "bf16"),
        Case("workers", 120, tiny, photos.two_workers, "ResNet", "fp32"),
    ]
    run = partial(runner.run_check, device=torch.device("cpu"))
    fine = {name: partial(tuple, [name, ""]) for name in ("passed", "not run")}
    verdicts = [run(fine, cases, section=new_section(1), out=folder / "gpu.json", seconds=600)]
    for name, check, seconds in [
        ("failed", partial(tuple, ["failed", "1 failed"]), 9),
        ("late", partial(hangs, None, folder / "other"), 0.1),
    ]:
        out = folder / f"{name}.json"
        verdicts.append(run({name: check}, cases, section=new_section(1), out=out, seconds=seconds))
    print(*verdicts)
