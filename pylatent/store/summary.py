"""A store in a few lines, finished or not."""

from pathlib import Path
from typing import Any

from ..messages import counted
from .files import shard_file, shard_names
from .manifest import Columns, read_manifest


def describe(folder: Path) -> list[str]:
    manifest = read_manifest(folder)
    recipe, source, failures = manifest["recipe"], manifest["source"], manifest["failures"]
    sizes = [shard_file(folder, name).stat().st_size for name in shard_names(folder)]
    state = "unfinished: run the same extraction again to finish it"
    if manifest["complete"]:
        inputs = counted(manifest["inputs"], "episode" if manifest["episodes"] else "input")
        state = f"finished, with {counted(manifest['rows'], 'row')} of {inputs}"
    classes = f"; {len(manifest['classes']):,} classes" if manifest["classes"] else ""
    lines = {
        "Store": state,
        "Files": f"{counted(len(sizes), 'shard')}, {sum(sizes) / 1e6:,.1f} MB, "
        f"format version {manifest['format_version']}",
        "Latents": _columns(manifest["fields"]),
        "Labels": _columns(manifest["label_fields"]) + classes,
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
    return [f"{title + ':':<11}{text}" for title, text in lines.items() if text]


def _columns(columns: Columns) -> str:
    return ", ".join(f"{name} {c['dtype']} {tuple(c['shape'])}" for name, c in columns.items())


def _members(members: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in members.items() if value is not None)
