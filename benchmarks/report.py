"""Results as the Markdown tables of docs/performance.md."""

from collections.abc import Iterable
from typing import Any

from .timing import Timing

Race = dict[str, Timing]


def tables(results: dict[str, Any]) -> list[str]:
    peers = "torch.compile", "torchvision v2"
    found = [
        _table(
            ["Batch", "pylatent", *peers],
            ([shape, *_against(race, *peers)] for shape, race in results[key].items()),
            title,
        )
        for key, title in (
            ("batches", "A fresh tensor, the last one dropped"),
            ("huge_pages", "The same, with huge pages for torch"),
            ("kept", "Eight fresh tensors, all kept"),
        )
    ]
    rows = []
    for shape, race in results["batches"].items():
        ours, fill = race["pylatent, out="], race["out.fill_"]
        rows.append([shape, _time(ours), _time(fill), f"{ours['median'] / fill['median']:.2f}"])
    found.append(_table(["Batch", "pylatent", "`out.fill_()`", "Ratio"], rows, "With `out=`"))
    one = [["64x64x3", *_against(results["one_frame"], "eager torch")]]
    found.append(_table(["Frame", "pylatent", "eager torch"], one, "One frame, without cutout"))
    frames = results["extraction_frames"]
    rows = [
        [
            name,
            f"{frames / race['pylatent']['median']:,.0f}",
            *_against(race, "careful torch", "research script"),
        ]
        for name, race in results["extraction"].items()
    ]
    header = ["Model", "Frames/s", "pylatent", "careful torch", "research script"]
    return [*found, _table(header, rows, f"Extracting {frames:,} frames")]


def best_of(race: Race, peer: str) -> Timing:
    ways = [timing for name, timing in race.items() if name.partition(":")[0] == peer]
    return min(ways, key=lambda timing: timing["median"])


def _against(race: Race, *peers: str) -> list[str]:
    cells = [_time(race["pylatent"])]
    for peer in peers:
        best = best_of(race, peer)
        cells.append(f"{_time(best)}, **{best['median'] / race['pylatent']['median']:.1f}x**")
    return cells


def _time(timing: Timing) -> str:
    seconds = timing["median"]
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit} ±{(timing['high'] - timing['low']) / 2 / seconds:.0%}"


def _table(header: list[str], rows: Iterable[list[str]], title: str) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
