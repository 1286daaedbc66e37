"""A store in a few lines, finished or not."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common import accounting
from ..common.episodes import describe_action_order
from ..common.messages import counted
from .files import shard_file, shard_names
from .manifest import Columns, read_manifest
from .reader import Store

_NAMES_SHOWN = 10


def describe(folder: Path) -> list[str]:
    manifest = read_manifest(folder)
    recipe, source, failures = manifest["recipe"], manifest["source"], manifest["failures"]
    sizes = [shard_file(folder, name).stat().st_size for name in shard_names(folder)]
    state = "unfinished: run the same extraction again to finish it"
    if manifest["complete"]:
        inputs = counted(manifest["inputs"], "episode" if manifest["episodes"] else "input")
        state = f"finished, with {counted(manifest['rows'], 'row')} of {inputs}"
    lines = {
        "Store": state,
        "Files": f"{counted(len(sizes), 'shard')}, {sum(sizes) / 1e6:,.1f} MB, "
        f"format version {manifest['format_version']}",
        "Latents": _columns(manifest["fields"]),
        "Labels": _columns(manifest["label_fields"]),
        "Source": f"{source['path'] or 'in memory'} ({source['format']})",
        "Reading": _members((source["options"] or {}) | recipe["reading"]),
        "Model": _members({"name": manifest["model"]["name"]} | recipe["model"]),
        "Input": _members(recipe["preprocessing"]),
        "Views": _members(recipe["views"] or {}),
        "Precision": recipe["precision"],
        "Failures": f"{len(failures):,}, first {next(iter(failures.values()))}" if failures else "",
    }
    if manifest["runs"]:
        run = manifest["runs"][-1]
        frames = counted(run["frames_encoded"], "frame")
        lines["Last run"] = f"{run['started']}, {frames} in {run['seconds']:.2f} s"
    titled = [f"{title + ':':<11}{text}" for title, text in lines.items() if text]
    return titled + findings(Store(folder))


def findings(store: Store) -> list[str]:
    """Return a line for each thing that was found in the source, decided about it or left out."""
    manifest = store.manifest
    lines = describe_labels(manifest.get("splits", []), manifest["classes"])
    if manifest["complete"] and store.has_episodes:
        order = describe_action_order(store.layouts(), manifest.get("action_orders", {}))
        lines.append(f"Action order: {order}")
    lines += accounting.describe(manifest.get("ignored", {}), manifest.get("metadata"))
    if manifest["format_version"] == 1:
        lines.append("Note: Format version 1 does not list the files that were ignored.")
        if manifest["source"]["format"] in ("images", "tfrecords", "webdataset"):
            lines.append("Note: Transparent images had their alpha dropped (background none).")
    return lines + [f"Note: {note}" for note in manifest.get("notes", [])]


def describe_labels(splits: Sequence[str], classes: Sequence[str]) -> list[str]:
    lines = []
    for title, names in ("Splits", splits), ("Classes", classes):
        shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        lines += [f"{title}: {len(names):,} ({shown})"] if names else []
    return lines


def _columns(columns: Columns) -> str:
    return ", ".join(f"{name} {c['dtype']} {tuple(c['shape'])}" for name, c in columns.items())


def _members(members: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in members.items() if value is not None)
