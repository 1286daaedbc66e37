"""The main contests as bars."""

import json
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from ..harness.contest import Table
from ..harness.hub_subjects import DIFFUSION_VAE
from ..harness.standings import best_way, contenders, rate_of
from ..harness.subjects import SUBJECTS
from .report import rate

# A title, a table and a row.
_PANELS = (
    *((f"{model} encoder", "float32", model) for model in SUBJECTS),
    (DIFFUSION_VAE, "float32", DIFFUSION_VAE),
    ("ResNet-50", "float32", "ResNet-50"),
    ("Extracting episodes, World Models", "episodes", "World Models, long"),
    ("Extracting JPEGs, Burgess", "images", "Burgess"),
    ("Photos, resize and centre crop", "photos", "Centre crop"),
    ("Photos, random resized crop", "photos", "Random resized crop"),
    ("Training loader", "loader", "CIFAR-shaped"),
    ("Kernel, 1000x64x64x3, results dropped", "fresh", "1000x64x64x3"),
)

# For each contender: its name, its rate, that as text, and whether it is ours.
Bars = list[tuple[str, float, str, bool]]


def contents(tables: Mapping[str, Table]) -> dict[str, Bars]:
    """Return each panel's bars, by its title."""
    panels = {}
    for title, key, row in _PANELS:
        if contest := tables.get(key, {}).get(row):
            ours, peers = contenders(contest)
            bars = [
                (name, round(rate_of(contest, name), 2), rate(contest, name), name in ours)
                for name in ours + peers
                if best_way(contest["times"], name)
            ]
            panels[title] = sorted(bars, key=lambda bar: bar[1])
    return panels


def draw(tables: Mapping[str, Table], file: Path) -> None:
    """Save the chart. Its description holds what it shows, so a test can tell if it is stale."""
    panels = contents(tables)
    rows = (len(panels) + 1) // 2
    figure = Figure((11.5, 0.4 + 2.1 * rows))
    figure.set_layout_engine("constrained", h_pad=0.1)
    figure.suptitle("Images a second on the CPU, in float32 (longer is faster)")
    for number, (title, bars) in enumerate(panels.items(), 1):
        names, rates, texts, ours = zip(*bars, strict=True)
        axes = figure.add_subplot(rows, 2, number)
        drawn = axes.barh(names, rates, color=["#1f6fb2" if x else "#b4b9be" for x in ours])
        axes.bar_label(drawn, texts, padding=3)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xlim=(0, 1.25 * max(rates)), xticks=[])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110, metadata={"Description": json.dumps(panels)})
