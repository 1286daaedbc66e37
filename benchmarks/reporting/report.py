"""Results as Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..harness.contest import LIMIT, OURS, SHORTCUTS, Contest, Table
from ..harness.record import Results, all_tables
from ..harness.standings import (
    best_of,
    best_way,
    contenders,
    fastest,
    rate_of,
    seconds_of,
    shortcuts,
    speed_up,
)
from ..harness.timing import Timing
from . import targets


class TableFormat(NamedTuple):
    """How a table of results is titled and what its cells show."""

    title: str
    rows: str  # the first column's heading
    unit: str  # "call" or "frame" for the time of one, or what a rate counts
    limit: str = ""


_FILL, _FMA = "writing alone", "FMA peak"
FORMATS = {
    "float32": TableFormat("Encoders in float32", "Model", "frames/s", _FMA),
    "single frames": TableFormat("Encoders on a single frame", "Model", "frame"),
    "bfloat16": TableFormat("Encoders in bfloat16", "Model", "frames/s"),
    "episodes": TableFormat(
        "Extracting episodes", "Model, source", "frames/s", "our encoder alone"
    ),
    "videos": TableFormat("Extracting videos with Burgess", "Video", "frames/s", "decoding alone"),
    "windows": TableFormat("Shuffled windows of 16 frames", "Video", "windows/s"),
    "photos": TableFormat("Photos to batches of 224x224", "Job", "images/s", "decoding alone"),
    "images": TableFormat("Extracting a folder of JPEGs", "Model", "images/s"),
    "tars": TableFormat("Extracting tar shards of JPEGs", "Model", "images/s"),
    "small files": TableFormat("Extracting 64x64 JPEG files", "Model", "images/s", "from an .npy"),
    "hub": TableFormat("Extracting JPEGs with hub models, loading included", "Job", "images/s"),
    "gil": TableFormat("Time under the GIL, per image", "Job", "frame"),
    "loader": TableFormat("Training loader", "Data", "images/s"),
    "reading": TableFormat("Reading random rows of a store", "Job", "rows/s"),
    "many shards": TableFormat("Reading random rows of many shards", "Store, job", "rows/s"),
    "ids": TableFormat("Finding an id", "Rows", "frame"),
    "fresh": TableFormat("Kernel, each result dropped", "Batch", "call"),
    "huge pages": TableFormat("Kernel, with huge pages for torch", "Batch", "call"),
    "kept": TableFormat("Kernel, eight results kept", "Batch", "call"),
    "out": TableFormat("Kernel, with `out=`", "Batch", "call", _FILL),
    "one frame": TableFormat("Kernel on one frame, without cutout", "Frame", "call"),
    "kernel by threads": TableFormat("Kernel by threads", "Threads", "images/s", _FILL),
    "encoder by threads": TableFormat(
        "World Models encoder by threads", "Threads", "frames/s", _FMA
    ),
    "extraction by threads": TableFormat(
        "World Models extraction by threads", "Threads", "frames/s"
    ),
    "kernel by size": TableFormat("Kernel by data size", "Images", "images/s", _FILL),
    "encoder by size": TableFormat("World Models encoder by data size", "Frames", "frames/s"),
    "gpu kernels": TableFormat("Kernels on a GPU", "Batch", "call", "a copy"),
    "gpu encoders": TableFormat("Encoders on a GPU", "Model", "frames/s"),
    "gpu episodes": TableFormat("Extracting episodes on a GPU", "Model", "frames/s"),
    "gpu photos": TableFormat("Extracting JPEGs on a GPU, after set-up", "Model", "images/s"),
    "gpu workers": TableFormat("Workers on one GPU, after set-up", "Model", "images/s"),
}


def format_of(key: str) -> TableFormat:
    """Return a table's format. One that has none is titled by its key, and shows rates."""
    return FORMATS.get(key, TableFormat(key, "Case", "items/s"))


def page(results: Results) -> str:
    """Render every table of a run."""
    tables = all_tables(results)
    parts = ["## Targets", *_targets(tables), "## Where pylatent loses", _losses(tables)]
    parts.append("## Results")
    for key in FORMATS | tables:
        if key in tables:
            form = format_of(key)
            parts += [f"### {form.title}", *_results(tables[key], form)]
    if "float32" in tables:
        parts += ["### Arithmetic of the float32 encoders", _arithmetic(tables["float32"])]
    if settings := list(_settings(tables)):
        header = ["Table", "Case", "Peer", "Fastest way", "Ways tried"]
        parts += ["### The peers' best settings", markdown_table(header, settings)]
    if runs := list(_runs(tables)):
        header = ["Case", "Contender", "Set-up", "Card busy", "Batch", "Encoder"]
        parts += ["### Set-up, and what it chose", markdown_table(header, runs)]
    if steps := list(_steps(results)):
        parts += ["## Steps", markdown_table(["Step", "Outcome", "Seconds", "Note"], steps)]
    return "\n\n".join([*parts, "## Measured on", *_provenance(results)]) + "\n"


def rate(contest: Contest, contender: str) -> str:
    """Format a contender's items per second, to three digits."""
    value = rate_of(contest, contender)
    return f"{float(f'{value:.3g}'):,.{0 if value >= 100 else 1}f}"


def times(ratio: float) -> str:
    """Format a ratio, as in 2.13x."""
    return f"{ratio:.{0 if ratio >= 30 else 1 if ratio >= 3 else 2}f}x"


def _results(table: Table, form: TableFormat) -> Iterator[str]:
    contests = table.values()
    ours, peers = (
        list(dict.fromkeys(name for contest in contests for name in contenders(contest)[side]))
        for side in (0, 1)
    )
    others = list(dict.fromkeys(name for contest in contests for name in shortcuts(contest)))
    names = ours + peers + others + [LIMIT] * any(best_way(x["times"], LIMIT) for x in contests)
    counted = form.unit.endswith("/s")
    header = [form.rows, *(form.limit if name == LIMIT else name for name in names)]
    rows = (
        [row, *(_cell(contest, name, ours[0], name in peers, form.unit) for name in names)]
        for row, contest in table.items()
    )
    if counted and any(contest["times"] for contest in contests):
        sizes = sorted({contest["items"] for contest in contests})
        listed = " or ".join(f"{size:,}" for size in sizes)
        yield f"In {form.unit}, timed on {listed} {form.unit.removesuffix('/s')}."
    yield markdown_table(header, rows)
    if sources := dict.fromkeys(contest["source"] for contest in contests if "source" in contest):
        yield f"The files repeat {', or '.join(sources)}."
    if others:
        yield f"Not counted as peers, since they do an easier job: {', '.join(others)}."
    absent = {name: why for contest in contests for name, why in contest["absent"].items()}
    for why in dict.fromkeys(absent.values()):
        lacking = (form.limit if name == LIMIT else name for name in absent if absent[name] == why)
        yield f"Absent ({why}): {', '.join(lacking)}."


def _cell(contest: Contest, name: str, ours: str, is_peer: bool, unit: str) -> str:
    if not best_way(contest["times"], name):
        return "-" if name.startswith(SHORTCUTS) else "absent"
    timing = best_of(contest["times"], name)
    if unit.endswith("/s"):
        cell = rate(contest, name)
    else:
        cell = _duration(timing["median"] / (contest["items"] if unit == "frame" else 1))
    if spread := _spread(timing):  # a single pass has none
        cell += f" ±{spread:.0%}"
    if name == LIMIT and "bytes" in contest:
        cell += f", {contest['bytes'] / timing['median'] / 1e9:,.0f} GB/s"
    if name == LIMIT:
        return f"{cell}, **{speed_up(contest, ours, name):.0%}**"
    return f"{cell}, **{times(speed_up(contest, ours, name))}**" if is_peer else cell


def _spread(timing: Timing) -> float:
    return (timing["high"] - timing["low"]) / 2 / timing["median"]


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def _case(verdict: targets.Verdict) -> list[str]:
    form = format_of(verdict.table)
    peer = form.limit if verdict.peer == LIMIT else verdict.peer
    return [form.title, verdict.row, verdict.ours, peer]


def _targets(tables: Mapping[str, Table]) -> Iterator[str]:
    rows = []
    for verdict in targets.verdicts(tables):
        outcome = (
            [times(verdict.ratio), _met(verdict.ratio >= verdict.goal)]
            if verdict.ratio
            else ["absent", "-"]
        )
        rows.append([*_case(verdict), times(verdict.goal), *outcome])
    for model, error in targets.vae_errors(tables).items():
        figures = f"{targets.MAX_ERROR:.0e}", f"{error:.0e}", _met(error < targets.MAX_ERROR)
        rows.append(["Error in float32", model, OURS, "float64", *figures])
    for key, goal, measured in (
        ("gil", targets.MAX_GIL_SECONDS, targets.gil_seconds(tables)),
        ("ids", targets.MAX_ID_SECONDS, targets.id_seconds(tables)),
    ):
        for job, seconds in measured.items():
            figures = _duration(goal), _duration(seconds), _met(seconds < goal)
            rows.append([FORMATS[key].title, job, OURS, "-", *figures])
    for row, busy, is_possible in targets.gpu_busy(tables):
        goal = targets.MIN_GPU_BUSY
        outcome = [_met(busy >= goal) if busy >= goal or is_possible else "decoding is the limit"]
        rows.append(["Card busy", row, OURS, "-", f"{goal:.0%}", f"{busy:.1%}", *outcome])
    header = ["Table", "Case", "Ours", "Against", "Goal", "Measured", "Verdict"]
    yield markdown_table(header, rows) if rows else "None applies to these results."


def _met(met: bool) -> str:
    return "met" if met else "**missed**"


def _losses(tables: Mapping[str, Table]) -> str:
    rows = [[*_case(loss), times(loss.ratio or 0)] for loss in targets.losses(tables)]
    header = ["Table", "Case", "Ours", "Fastest peer", "Our speed / the peer's"]
    return markdown_table(header, rows) if rows else "Nowhere in these results."


def _arithmetic(table: Table) -> str:
    rows = []
    for row, contest in table.items():
        peer = fastest(contest, contenders(contest)[1])
        if not peer or LIMIT not in contest["times"]:
            continue
        plain, ours = contest["multiply_adds"], contest.get("our_multiply_adds")
        errors = (contest["errors"][best_way(contest["times"], x) or x] for x in (OURS, peer))
        rows.append([
            row,
            f"{2 * plain / seconds_of(contest, LIMIT) / 1e9:,.0f} GFLOP/s",
            f"{plain / contest['items'] / 1e6:,.1f} M",
            f"{ours / contest['items'] / 1e6:,.1f} M" if ours else "not counted",
            f"{speed_up(contest, OURS, LIMIT) * ours / plain:.0%}" if ours else "-",
            f"{speed_up(contest, peer, LIMIT):.0%}",
            *(f"{error:.0e}" for error in errors),
        ])  # fmt: skip
    header = [
        "Model", _FMA, "Plain multiply-adds per frame", "Ours", "Our use of the peak",
        "The fastest peer's", "Our error", "The fastest peer's",
    ]  # fmt: skip
    return markdown_table(header, rows)


def _settings(tables: Mapping[str, Table]) -> Iterator[list[str]]:
    for key in "float32", "bfloat16", "episodes", "photos", "images", "tars", "loader":
        for row, contest in tables.get(key, {}).items():
            for peer in contenders(contest)[1] if "heats" in contest else ():
                ways = {*contest["heats"], *contest["times"]}
                tried = sum(way.startswith(f"{peer}:") for way in ways)
                if tried > 1:
                    best = str(best_way(contest["times"], peer)).partition(": ")[2]
                    yield [FORMATS[key].title, row, peer, best, str(tried)]


def _runs(tables: Mapping[str, Table]) -> Iterator[list[str]]:
    for table in tables.values():
        for row, contest in table.items():
            for name, run in contest.get("runs", {}).items():
                busy = f"{run['gpu_busy']:.0%}" if "gpu_busy" in run else "-"
                setup, batch = _duration(run["setup_seconds"]), str(run["batch_size_used"])
                yield [row, name, setup, busy, batch, run["encoder"]]


def _steps(results: Results) -> Iterator[list[str]]:
    for part in results.values():
        for name, step in part.get("steps", {}).items():
            yield [name, step["outcome"], str(step["seconds"]), step["note"]]


def _provenance(results: Results) -> Iterator[str]:
    rows = []
    for name, part in results.items():
        found = part["hardware"]
        hardware = f"{found['cpu']} ({found['instruction_set']}), {found['threads']} threads"
        hardware += f", {found['gpu']}" if found["gpu"] else ""
        rounds = f"absent: {part['absent']}" if "absent" in part else str(part["rounds"])
        rows.append([name, hardware, part["commit"], rounds])
    yield markdown_table(["Section", "Hardware", "Commit", "Rounds"], rows)
    versions = (
        f"{x} {number}" for part in results.values() for x, number in part["versions"].items()
    )
    yield f"With {', '.join(dict.fromkeys(versions))}."


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
