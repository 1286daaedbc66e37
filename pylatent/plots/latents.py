"""A store: what each dimension carries, and a map of the rows."""

import math

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..common.rows import Array, Int64s
from ..store import Store
from ..store.manifest import usual_values
from .captions import caption, class_caption, inches, path_caption

_MAX_VALUES = 16 * 2**20  # read from a field; a larger store is sampled
_MAX_POINTS = 4000
_MAX_NAMES = 20
_COMPONENTS, _NEIGHBOURS, _RANDOM_PAIRS, _STEPS = 50, 12, 30, 300


def store_figure(store: Store, seed: int) -> Figure:
    """Draw each dimension's KL or spread, beside a map of the rows."""
    is_gaussian = {"mu", "logvar"} <= set(store.fields)
    field = "mu" if is_gaussian else store.fields[0]
    column = store.manifest["fields"][field]
    count = min(len(store), max(100, _MAX_VALUES // usual_values({field: column})))
    rows = np.random.default_rng(seed).choice(len(store), count, replace=False)

    def read(name: str) -> Array:
        """Return (N, channels, positions), of the first view."""
        values = store[name][rows, 0] if store.views else store[name][rows]
        if shape := column.get("usual_shape"):
            values = [_stretched(row, shape[bool(store.views) :]) for row in values]
        values = np.asarray(values, np.float32)
        return values.reshape(count, math.prod(values.shape[1:2]), -1)

    values = read(field)
    figure = Figure((9, 3.8), layout="constrained")
    bars, points = figure.subplots(1, 2, width_ratios=(1, 1.1))
    share = f"{count:,} of " * (count < len(store))
    figure.suptitle(f"{path_caption(store.path)}: {share}{len(store):,} rows")
    unit = "dimension" if values.shape[2] == 1 else "channel"
    if is_gaussian:
        logvar = read("logvar").astype(np.float64)
        heights = ((values**2 + np.expm1(logvar) - logvar) / 2).sum(2).mean(0)
        bars.set(title=f"KL by {unit}: {heights.sum():.2f} in all", ylabel="nats")
    else:
        heights = values.std((0, 2))
        bars.set(title=f"Spread by {unit}", ylabel="standard deviation")
    _draw_bars(bars, heights, unit)
    rows = rows[:_MAX_POINTS]
    points.set_title(f"{caption(field)} of {len(rows):,} rows, near ones together")
    places = neighbour_map(values[: len(rows)].reshape(len(rows), -1), seed)
    figure.set_figwidth(8.5 + inches(_draw_map(points, places, store, rows), 9))
    return figure


def _stretched(row: Array, shape: list[int]) -> Array:
    """Bring a row to a shape, by repeating or skipping positions evenly."""
    pairs = zip(row.shape, shape, strict=True)
    return row[np.ix_(*(np.arange(new) * old // new for old, new in pairs))]


def _draw_bars(axes: Axes, heights: Array, unit: str) -> None:
    order = np.argsort(-heights, kind="stable")
    if len(order) <= 64:
        axes.bar(range(len(order)), heights[order])
        size = min(9, 250 / len(order))
        axes.set_xticks(
            range(len(order)), map(str, order), size=size, rotation=90 * (len(order) > 20)
        )
        axes.set(xlabel=unit, xlim=(-0.8, len(order) - 0.2))
    else:
        axes.stairs(heights[order], fill=True)
        axes.set_xlabel(f"{unit}s, highest first")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_map(axes: Axes, places: Array, store: Store, rows: Int64s) -> list[str]:
    """Draw the rows, coloured by label or episode. Return the legend's names."""
    axes.set_axis_off()
    axes.set_aspect("equal", "datalim")
    if "labels" in store.label_fields:
        kind, groups = "label", store["labels"][rows]
    elif store.has_episodes:
        kind, groups = "episode", np.searchsorted(store.episode_starts, rows, "right") - 1
    else:
        kind, groups = "", np.zeros(len(rows), np.int64)
    found, numbers = np.unique(groups, return_inverse=True)
    named = len(found) <= _MAX_NAMES
    if named:
        palette = colormaps["tab10" if len(found) <= 10 else "tab20"](np.arange(len(found)))
    else:
        palette = colormaps["turbo"](np.linspace(0, 1, len(found)))
    palette[found < 0] = 0.8, 0.8, 0.8, 1
    area = np.clip(8000 / len(rows), 4, 30)
    axes.scatter(places[:, 0], places[:, 1], area, palette[numbers], linewidths=0)
    names = []
    if kind and named:
        known = store.manifest["classes"] if kind == "label" else store.episodes
        # The space keeps a name that starts with "_" from being taken for a hidden one.
        names = [f" {class_caption(group, known)}" for group in found.tolist()]
        axes.legend(
            [Line2D([], [], color=colour, marker="o", linestyle="") for colour in palette], names,
            title=kind, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False,
            handletextpad=0, fontsize=9 if len(found) <= 12 else 7,
        )  # fmt: skip
    elif kind:
        axes.set_title(f"{axes.get_title()}\ncoloured by {kind}")
    return names


def neighbour_map(rows: Array, seed: int) -> Array:
    """Map (N, D) rows to (N, 2) points, keeping near rows near.

    A VAE's active dimensions all have about the same variance, so principal components are only
    the start: neighbours then attract, and random pairs repel.
    """
    rng, count = np.random.default_rng(seed), len(rows)
    values = torch.from_numpy(rows - rows.mean(0)).float()
    if values.shape[1] > 10 * _COMPONENTS:  # a random projection keeps distances, and saves time
        values = values @ torch.from_numpy(rng.normal(size=(values.shape[1], 500))).float()
    values = values @ torch.linalg.eigh(values.T @ values)[1].flip(1)[:, :_COMPONENTS]
    points = torch.zeros(count, 2)
    points[:, : values.shape[1]] = values[:, :2]
    if count <= 2 * _NEIGHBOURS or not points.any():
        return points.numpy()
    # Each point is a complex number, which halves the number of operations.
    places = torch.view_as_complex(points * (3 / points.std()))
    near = torch.cdist(values, values).topk(_NEIGHBOURS + 1, largest=False).indices[:, 1:]
    for step in range(_STEPS):
        pull = places[near] - places[:, None]
        pull /= 1 + _squared(pull)
        push = places[:, None] - places[rng.integers(count, size=(count, _RANDOM_PAIRS))]
        push /= (0.05 + _squared(push)) * (1 + _squared(push))
        force = (pull.sum(1) + push.sum(1)).index_add_(0, near.flatten(), -pull.flatten())
        places = places + force * (0.5 * (1 - step / _STEPS) ** 2)
    return torch.view_as_real(places).numpy()


def _squared(offsets: torch.Tensor) -> torch.Tensor:
    return offsets.real.square() + offsets.imag.square()
