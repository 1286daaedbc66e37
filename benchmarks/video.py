"""Videos to a store, and shuffled windows from that store against decoding them each time."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from PIL import Image

import pylatent
from pylatent.images.fit import Frames

from .extraction import extractor
from .harness.contest import LIMIT, OURS, Table, fewer_rounds, shortlist, side_by_side
from .harness.runtimes import Runtimes
from .harness.subjects import SUBJECTS, example_frames
from .harness.threads import pool
from .reporting.targets import DECODING, VIDEO_SCRIPT

MODEL, WINDOW = "Burgess", 16
# A path in the folder of real data, the encoder of a stand-in, and the copies for each core.
_CLIPS = {
    "H.264": ("videos/nasa_13013.mp4", "libx264", 8),
    "AV1": (
        "lerobot/videos/chunk-000/observation.images.cam_high/episode_000001.mp4",
        "libsvtav1",
        3,
    ),
}


def write_video(file: Path, count: int, codec: str = "libx264") -> None:
    """Write the example frames, enlarged to 480x270, at 30 a second."""
    images = [Image.fromarray(x).resize((480, 270)) for x in example_frames(min(count, 256))]
    with av.open(file, "w") as container:
        stream: Any = container.add_stream(
            codec, 30, {"preset": "12" if "av1" in codec else "fast"}
        )
        stream.width, stream.height = 480, 270
        for image in islice(cycle(images), count):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))  # type: ignore[no-untyped-call]
        container.mux(stream.encode())


def _frames(file: Path, threads: int, start: int = 0) -> Iterator[av.VideoFrame]:
    """Yield the frames from the one numbered `start`, at a constant rate."""
    with av.open(file) as container:
        stream: Any = container.streams.best("video")
        stream.thread_count, stream.thread_type = threads, "AUTO"
        first = (start - 0.5) / stream.average_rate / stream.time_base
        if start:
            container.seek(int(first), stream=stream)
        yield from (frame for frame in container.decode(stream) if frame.pts >= first)


def _resized(frames: Iterator[av.VideoFrame]) -> Iterator[Frames]:
    reformatter = VideoReformatter()
    for frame in frames:
        rgb = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        yield np.asarray(Image.fromarray(rgb).resize((64, 64), Image.Resampling.BILINEAR))


def _script(encode: Callable[[Frames], Any], threads: int, batch: int, file: Path) -> None:
    images, parts = _resized(_frames(file, threads)), []
    while some := list(islice(images, batch)):
        parts.append(encode(np.stack(some)))
    np.savez(file.parents[1] / file.stem, *map(np.concatenate, zip(*parts, strict=True)))


def _on_each_core(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return list(pool(torch.get_num_threads()).map(function, items))


def _contests(name: str, files: list[Path], rounds: int) -> dict[str, Table]:
    model, scratch = SUBJECTS[MODEL].model(), files[0].parents[1]
    encode, ours = Runtimes(model).session(threads=1), extractor(files[0].parent, model, scratch)
    ways: dict[str, Callable[[], object]] = {
        f"{VIDEO_SCRIPT}: batch {batch}, {threads} for each decoder": partial(
            _on_each_core, partial(_script, encode, threads, batch), files
        )
        for threads, batch in ((1, 16), (1, 64), (2, 64))
    }
    store = ours()
    for way in ways.values():
        way()
        saved = [np.load(scratch / f"{file.stem}.npz")["arr_0"] for file in files]
        np.testing.assert_allclose(np.concatenate(saved), store["mu"][:], 0, 1e-4)
    best, heats = shortlist(ways, min(rounds, 2), keep=1)
    alone = partial(_on_each_core, lambda file: sum(1 for _ in _frames(file, 1)), files)
    videos = side_by_side({name: ({OURS: ours, **best, LIMIT: alone}, len(store))}, rounds, {})
    videos[name]["heats"] = heats

    store = pylatent.open_store(scratch / "store")
    windows, length = store.windows(WINDOW), len(store) // len(files)
    picks = np.random.default_rng(0).integers(len(windows), size=64 if rounds > 1 else 2).tolist()

    def decoded(number: int) -> Any:
        file, start = divmod(int(windows.starts[number]), length)
        return encode(np.stack([*islice(_resized(_frames(files[file], 1, start)), WINDOW)]))[0]

    np.testing.assert_allclose(_on_each_core(decoded, picks), windows[picks]["mu"], 0, 1e-4)
    reading = {
        OURS: partial(windows.__getitems__, picks),
        DECODING: partial(_on_each_core, decoded, picks),
    }
    return {"videos": videos, "windows": side_by_side({name: (reading, len(picks))}, rounds, {})}


def measure(rounds: int, data: Path | None) -> dict[str, Table]:
    """`data` is the folder that has `_CLIPS`. Without it, videos are generated."""
    tables: dict[str, Table] = {"videos": {}, "windows": {}}
    for name, (path, codec, copies) in _CLIPS.items():
        with TemporaryDirectory() as scratch:
            (folder := Path(scratch, "videos")).mkdir()
            count = torch.get_num_threads() * (copies if rounds > 1 else 1)
            files = [folder / f"{number}.mp4" for number in range(count)]
            if is_real := bool(data and (data / path).exists()):
                shutil.copyfile(Path(data or "", path), files[0])
            else:
                write_video(files[0], 390 if rounds > 1 else WINDOW, codec)
            for file in files[1:]:
                shutil.copyfile(files[0], file)
            frame = next(_frames(files[0], 1))
            row = f"{name}, {frame.width}x{frame.height}"
            for key, table in _contests(row, files, fewer_rounds(rounds)).items():
                table[row]["source"] = Path(path).name if is_real else "generated frames"
                tables[key] |= table
    return tables
