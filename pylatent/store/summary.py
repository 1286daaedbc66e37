"""A store, finished or not, and a run of an extraction into it, in a few lines."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from ..common import accounting
from ..common.episodes import describe_action_order
from ..common.messages import counted
from ..errors import PylatentError
from ..io.concurrency import concurrently, most_in_flight
from ..io.locations import Location, wrap_outages
from ..io.urls import Entry
from .fields import RaggedField
from .files import RETIRED, list_shards
from .manifest import Columns, Manifest, json_hash
from .reader import Store
from .shard import Shard
from .versions import pending_manifest

_NAMES_SHOWN, _COLUMNS_SHOWN, _SHAPES_SHOWN = 10, 40, 5
_SHAPES_COUNTED = 10_000  # so that describing takes the same time at any size


@wrap_outages()
def describe(folder: Location) -> list[str]:
    """Return what the store holds and lacks; then, after an empty line, how it was made."""
    store = Store(folder)
    manifest = store.manifest
    recipe, source, failures = manifest["recipe"], manifest["source"], manifest["failures"]
    shards = list_shards(folder)
    if not manifest["complete"]:
        remedy = "See what failed, below" if failures else "The same extraction finishes it"
        rows = _pending_rows(folder, manifest, shards)
        state = f"unfinished, with {counted(rows, 'row')} so far. {remedy}"
    elif store.has_episodes:
        episodes = counted(manifest["episodes"], "episode")
        state = f"finished, with {counted(manifest['rows'], 'row')} of {episodes}"
    else:
        state = f"finished, with {counted(manifest['rows'], 'image')}"
    model = dict(recipe["model"])
    model |= {"commit": commit} if (commit := manifest["model"].get("commit")) else {}
    others = dict(manifest["label_fields"])
    labels = {"labels": others.pop("labels")} if "labels" in others else {}
    contents = {
        "Store": state,
        "Latents": _columns(manifest["fields"]),
        **_commonest_shapes(store),
        "Labels": _columns(labels),
        "Columns": _columns(others, brief=True),
        "Model": f"{manifest['model']['name'] or 'a Python object'} ({model.pop('architecture')})",
    }
    lines = _titled(contents) + _findings(store)
    if manifest["complete"] and (pending := pending_manifest(folder, store.version.number)):
        later = shards.keys() - set(store.version.index.shard_name)
        job = "overwrite" if pending.get("attempt") else "update"
        failure = next(iter(pending["failures"].values()), "The same extraction finishes it.")
        rows = _pending_rows(folder, pending, later)
        lines.append(f"Unfinished {job}: {counted(rows, 'row')} so far. {failure}")
    if first := next(iter(failures.values()), None):
        title = "Skipped" if manifest["complete"] else "Failed"
        lines.append(f"{title}: {len(failures):,}, listed in manifest.json. The first: {first}")
    details = {
        "Source": f"{source['path'] or 'in memory'} ({source['format']})",
        "Reading": _members((source["options"] or {}) | recipe["reading"]),
        "Input": _members(recipe["preprocessing"]),
        "Views": _members(recipe["views"] or {}),
        "Model details": _members(model),
        "Precision": recipe["precision"],
        "Files": f"{_size_of(shards)}, format version {manifest['format_version']}",
        "Kept for readers of earlier versions": _size_of(list_shards(folder, RETIRED), ""),
    }
    for run in manifest["runs"][-1:]:
        encoded = counted(run["frames_encoded"], row_noun(store))
        details["Last run"] = f"{run['started']}, encoded {encoded} in {run['seconds']:.2f} s"
    encoders = [_encoder(run) for run in manifest["runs"] if "encoder" in run]
    return [*lines, "", *_titled(details), *(encoders[-1] if encoders else [])]


def _size_of(shards: Mapping[str, Entry], empty: str = "no shards") -> str:
    megabytes = sum(entry.stamp.size for entry in shards.values()) / 1e6
    return f"{counted(len(shards), 'shard')}, {megabytes:,.1f} MB" if shards else empty


def _pending_rows(folder: Location, pending: Manifest, shards: Iterable[str]) -> int:
    def rows(name: str) -> int:
        with suppress(PylatentError):  # it is damaged, or an extraction has just deleted it
            if (shard := Shard(folder, name)).metadata.get("recipe") == recipe:
                return int(shard.piece_starts[-1])
        return 0

    recipe = json_hash(pending["recipe"])
    return sum(concurrently(rows, list(shards), most_in_flight(folder)))


def describe_run(store: Store, name: str, run: dict[str, Any]) -> list[str]:
    """Return what the store `name` holds after `run`, and how much that encoded, and how."""
    frames, seconds, settings = run["frames_encoded"], run["seconds"], run["settings"]
    lines = [_contents(store, name, run)]
    if run["finished"]:
        others = [column for column in store.label_fields if column != "labels"]
        lines += _titled({"Columns": _first_of(others, _NAMES_SHOWN)})
    lines += _findings(store)
    if not frames:
        return [*lines, "Nothing needed encoding."]
    stages = ", ".join(f"{stage} {time:.2f} s" for stage, time in run["stage_seconds"].items())
    setup = run["stage_seconds"]["prepare"]
    speed, noun = frames / (seconds - setup), row_noun(store)
    rate = f"{speed:,.{0 if speed > 100 else 2}f} {noun}s/s after {setup:.2f} s of set-up"
    where = ",".join(settings["devices"]) + (" under Ray" if settings["ray"] else "")
    return [
        *lines,
        f"Encoded {counted(frames, noun)} in {seconds:.2f} s: {rate}",
        *_encoder(run),
        f"On {where} in {settings['precision']}, "
        f"within {run['error_from_float32']:.1e} of the plain float32 model",
        f"Time by stage (they overlap): {stages}",
        *_gpu_lines(run),
    ]


def _gpu_lines(run: dict[str, Any]) -> list[str]:
    """Return how well a run used its GPUs, and how it could use them better."""
    if "gpu_busy" not in run:
        return []
    tried = counted(len({trial["encoder"] for trial in run["tuning"]}), "candidate")
    lines = [f"GPU: busy {run['gpu_busy']:.0%} of the time after set-up, which raced {tried}"]
    lines += [f"Note: {note}" for note in run["notes"]]
    if run["settings"]["precision"] == "fp32" and run["gpus_have_bf16"]:
        lines.append(
            "Note: This GPU has bf16. In a new store, `precision='bf16'` gives two or three "
            "digits, and usually runs a large model much faster."
        )
    return lines


def row_noun(store: Store) -> str:
    """Return what messages call one of the store's rows."""
    return "frame" if store.has_episodes else "image"


def _contents(store: Store, name: str, run: dict[str, Any]) -> str:
    if not run["finished"]:
        settings, state = (
            run["settings"],
            "as it was" if store.manifest["complete"] else "unfinished",
        )
        return (
            f"Share {settings['share']}, as set by {settings['share_origin']}, is stored. {name} "
            f"stays {state} until all the others are too. To encode them all here, pass "
            "`share='0/1'`."
        )
    rows = counted(len(store), row_noun(store))
    if store.has_episodes:
        rows += f" of {counted(store.manifest['episodes'], 'episode')}"
    fields = store.fields + ["labels"] * ("labels" in store.label_fields)
    shapes = (f"{field} {_shape(store[field].shape)}" for field in fields)
    return f"{name} holds {rows}: {', '.join(shapes)}"


def _encoder(run: dict[str, Any]) -> list[str]:
    """Return lines that name the encoder that `run` used, and say why no faster one was."""
    fallbacks = [f"Encoder fallback: {reason}" for reason in run.get("encoder_fallbacks", [])]
    return _titled({"Encoder": run.get("encoder")}) + fallbacks


def _findings(store: Store) -> list[str]:
    """Return a line for each thing that was found in the source, decided about it or left out."""
    manifest = store.manifest
    lines = describe_labels(manifest.get("splits", []), manifest["classes"])
    if manifest["complete"] and store.has_episodes:
        order = describe_action_order(store.layouts(), manifest.get("action_orders", {}))
        lines += _titled({"Action order": order})
    lines += accounting.describe(manifest.get("ignored", {}), manifest.get("metadata"))
    if manifest["format_version"] == 1:
        lines.append("Note: Format version 1 does not list the files that were ignored.")
        if manifest["source"]["format"] in ("images", "tfrecords", "webdataset"):
            lines.append("Note: Transparent images had their alpha dropped (background none).")
    return lines + [f"Note: {note}" for note in manifest.get("notes", [])]


def describe_labels(splits: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return a line for the splits and one for the classes, if there are any."""
    lines = []
    for title, names in ("Splits", splits), ("Classes", classes):
        shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
        lines += [f"{title}: {len(names):,} ({shown})"] if names else []
    return lines


def _titled(facts: dict[str, Any]) -> list[str]:
    return [f"{title}: {text}" for title, text in facts.items() if text]


def _first_of(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _shape(shape: Iterable[int | None]) -> str:
    return str(tuple(shape)).replace("None", "*")


def _columns(columns: Columns, brief: bool = False) -> str:
    """List columns with their types. `brief` leaves out the shape of a single value."""

    def words(name: str, column: dict[str, Any]) -> str:
        dtype = "text" if column["dtype"] == "str" else column["dtype"]
        shape = f" {_shape(column['shape'])}" if column["shape"] or not brief else ""
        return f"{name} {dtype}{shape}"

    return _first_of([words(*entry) for entry in columns.items()], _COLUMNS_SHOWN)


def _commonest_shapes(store: Store) -> dict[str, str]:
    """Return a title and a line for what the varying axes of the first ragged field come to."""
    ragged = [name for name, x in store.manifest["fields"].items() if None in x["shape"]]
    if not (ragged and store.manifest["complete"]):
        return {}
    field = cast(RaggedField, store[ragged[0]])
    shapes = field.varying_sides(slice(_SHAPES_COUNTED)).tolist()
    counts = Counter("x".join(map(str, shape)) for shape in shapes).most_common()
    some = f" in the first {_SHAPES_COUNTED:,} rows" * (len(store) > _SHAPES_COUNTED)
    listed = [f"{shape} ({counted(count, 'row')})" for shape, count in counts]
    return {f"Shapes of {field.name}{some}": _first_of(listed, _SHAPES_SHOWN)}


def _members(members: dict[str, Any]) -> str:
    def brief(value: Any) -> Any:
        is_long = isinstance(value, list) and len(value) > _NAMES_SHOWN
        return f"({len(value):,} values)" if is_long else value

    return ", ".join(f"{name} {brief(x)}" for name, x in members.items() if x is not None)
