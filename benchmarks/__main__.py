"""Run the benchmarks: `python -m benchmarks`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer

from pylatent.kernels.backends.cuda import gpu_problem

from . import encoders, extraction, loader, preprocess, reading, scaling, video
from .gpu import arrays
from .harness.contest import Table
from .harness.record import load, new_section, save
from .hub import jobs
from .photos import gil, loading, sources, stores
from .reporting import report

_ONLY = "Run this section, and keep the others that --out holds. May be repeated."
_ROLLOUTS = "Episodes to extract: a flat folder of .npz files, each with 64x64 frames in `sx`."
_PHOTOS = "A tree of JPEGs, which are repeated as needed. Without it, some are generated."
_DATA = "The tests' folder of real data, for its videos. Without it, some are generated."


def main(
    out: Annotated[Path | None, typer.Option(help="Write the results here, as JSON.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="SECTION", help=_ONLY)] = None,
    rollouts: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help=_ROLLOUTS)
    ] = None,
    photos: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help=_PHOTOS)] = None,
    data: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help=_DATA)] = None,
    rounds: Annotated[int, typer.Option(min=2, help="Slow contests take about half.")] = 9,
    quick: Annotated[bool, typer.Option("--quick", help="Only check that outputs agree.")] = False,
) -> None:
    """Run the benchmarks and print their tables. Run nothing else meanwhile.

    The sections are kernel, loader, encoders, extraction, video, photos, images, hub, gil,
    reading, scaling and gpu. The section hub downloads three models.
    """
    rounds = 1 if quick else rounds
    sections: dict[str, Callable[[int], dict[str, Table]]] = {
        "kernel": preprocess.measure,
        "loader": lambda rounds: {"loader": {"CIFAR-shaped": loader.epoch(rounds, quick)}},
        "encoders": encoders.measure,
        "extraction": lambda rounds: extraction.measure(rounds, rollouts),
        "video": lambda rounds: video.measure(rounds, data),
        "photos": lambda rounds: loading.measure(rounds, photos),
        "images": lambda rounds: stores.measure(rounds, photos),
        "hub": lambda rounds: jobs.measure(rounds, photos),
        "gil": gil.measure,
        "reading": reading.measure,
        "scaling": scaling.measure,
        "gpu": arrays.measure,
    }
    if unknown := set(only or ()) - sections.keys():
        sys.exit(f"error: --only {unknown.pop()}: is unknown. Choose from: {', '.join(sections)}.")
    if rollouts and not any(rollouts.glob("*.npz")):
        sys.exit(f"error: --rollouts {rollouts}: holds no .npz file. Name the episodes' folder.")
    if photos and not any(sources.usable_jpegs(photos)):
        sys.exit(f"error: --photos {photos}: holds no upright RGB or grey JPEG. Name another.")
    results = load(out) if only and out and out.exists() else {}
    for name in only or sections:
        torch.manual_seed(0)
        section, start = new_section(rounds), time.monotonic()
        if name == "gpu" and (reason := gpu_problem()):
            section["absent"] = reason
        else:
            section["tables"] = sections[name](rounds)
        section["seconds"] = round(time.monotonic() - start)
        print(f"{name}: {section.get('absent', 'done')}, {section['seconds']} s", file=sys.stderr)
        results[name] = section
        if out:  # after each section, so that a later failure loses nothing
            save(results, out)
    print("All outputs agree." if quick else report.page(results))


typer.run(main)
