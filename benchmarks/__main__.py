import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

import pylatent
from pylatent.models.burgess import BurgessVAE
from pylatent.models.world_models import WorldModelsVAE

from . import extraction, preprocess, report
from .machine import describe_machine

ROOT = Path(__file__).parents[1]


def main(
    out: Annotated[Path | None, typer.Option(help="Write the results here, as JSON.")] = None,
    rollouts: Annotated[Path, typer.Option(help="A flat folder in zhoubin's layout.")] = ROOT
    / "examples/rollouts",
    rounds: Annotated[int, typer.Option(min=2)] = 31,
    batches_only: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the benchmarks and print their tables. Run nothing else meanwhile."""
    torch.manual_seed(0)
    shapes = {"x".join(map(str, shape)): shape for shape in preprocess.SHAPES}
    batches = {name: preprocess.batch(shape, rounds) for name, shape in shapes.items()}
    if batches_only:
        print(json.dumps(batches))
        return
    # torch reads this setting once, so it takes a process of its own.
    huge_pages = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", "--batches-only", f"--rounds={rounds}"],
        env=os.environ | {"THP_MEM_ALLOC_ENABLE": "1"},
        cwd=ROOT,
    )
    few = max(2, rounds // 4)
    results = {
        "machine": describe_machine("torchvision"),
        "batches": batches,
        "kept": {name: preprocess.batch(shape, few, keep=True) for name, shape in shapes.items()},
        "huge_pages": json.loads(huge_pages),
        "one_frame": preprocess.one_frame(rounds),
        "extraction_frames": len(pylatent.open_dataset(rollouts)),
        "extraction": {
            model.architecture: extraction.whole_extraction(rollouts, model, few)
            for model in (WorldModelsVAE(), BurgessVAE())
        },
    }
    print(*report.tables(results), sep="\n")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(results, indent=1) + "\n")


typer.run(main)
