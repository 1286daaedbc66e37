"""Videos and robot datasets whose frames show their own numbers, and the ffmpeg command."""

import json
import os
import shutil
import subprocess
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import pylatent

_BITS = 12


def numbered(numbers):
    """Return 48x64 frames of 3x4 black or white squares, which survive any codec."""
    bits = np.array(numbers)[:, None] >> np.arange(_BITS) & 1
    squares = (bits * 255).astype(np.uint8).reshape(-1, 3, 4, 1)
    return squares.repeat(16, 1).repeat(16, 2).repeat(3, 3)


def numbers_in(frames):
    bits = np.asarray(frames)[:, 8::16, 8::16, 0].reshape(-1, _BITS) > 127
    return (bits @ (1 << np.arange(_BITS))).tolist()


def number_model():
    return pylatent.wrap_module(torch.nn.Flatten(), (3, 4), channels=1, resize="box")


def stored_numbers(latents):
    return ((np.asarray(latents) > 0.5) @ (1 << np.arange(_BITS))).tolist()


def write_video(file, numbers, codec="libx264", milliseconds=None, gop=10, **container_options):
    """Write numbered frames at 20 a second, or at the times given."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(file, "w", options=container_options) as container:
        stream = container.add_stream(codec, 20, {"g": str(gop), "sc_threshold": "0"})
        stream.height, stream.width, stream.thread_count = 48, 64, 1
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if milliseconds is not None:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        for at, image in enumerate(numbered(numbers)):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts = at if milliseconds is None else milliseconds[at]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def ffmpeg(*arguments):
    if not (shutil.which("ffmpeg") or os.environ.get("PYLATENT_TEST_REQUIRE_TOOLS")):
        pytest.skip("needs the ffmpeg command")
    command = ["ffmpeg", "-v", "error", "-nostdin", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout


def ffmpeg_frames(file, *options):
    """Return every frame as the ffmpeg command shows it."""
    data = ffmpeg("-i", file, *options, "-vsync", "0", "-pix_fmt", "rgb24", "-c", "ppm", "-f",
                  "image2pipe", "-")  # fmt: skip
    width, height = Image.open(BytesIO(data)).size
    images = np.frombuffer(data, np.uint8).reshape(
        -1, data.index(b"255\n") + 4 + height * width * 3
    )
    return images[:, -height * width * 3 :].reshape(-1, height, width, 3)


CAMERAS = {"observation.images.top": "video", "observation.images.wrist": "image"}
TASKS = ["Pick up the cube.", "=Öffne die Tür,\n慢慢地"]


def frame_number(camera, episode, step):
    return 1000 * camera + 100 * episode + step


def write_lerobot(root, version, lengths=(12, 7, 25), cameras=CAMERAS):
    """Write a dataset whose action t is [episode, t]. Version 3 has two episodes in each file."""
    root, is_3 = Path(root), version == "v3.0"
    name = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}" if is_3 else "episode_{episode_index:06d}"
    )
    chunk = "" if is_3 else "chunk-{episode_chunk:03d}/"
    info = {
        "codebase_version": version,
        "fps": 20,
        "chunks_size": 2,
        "total_episodes": len(lengths),
        "splits": {"train": "0:2", "validation": f"2:{len(lengths)}"},
        "data_path": f"data/{chunk}{name}.parquet",
        "video_path": f"videos/{chunk}{{video_key}}/{name}.mp4",
        "features": {name: {"dtype": kind, "shape": [48, 64, 3]} for name, kind in cameras.items()},
    }
    tables, videos, episodes = {}, {}, []
    for number, length in enumerate(lengths):
        place = {"chunk_index": 0, "file_index": number // 2}
        fields = place | {"episode_chunk": number // 2, "episode_index": number}
        entry = {"episode_index": number, "length": length}
        entry |= {f"data/{key}": value for key, value in place.items() if is_3}
        steps, floats = np.arange(length), pa.list_(pa.float32())
        columns = {
            "action": pa.array([[number, step] for step in steps], pa.list_(pa.float32(), 2)),
            "observation.state": pa.array([[-step] for step in steps], floats),
            "next.done": steps == length - 1,
            "timestamp": np.float32(steps / 20),
            "episode_index": np.full(length, number),
            "task_index": steps // 5 % 2,
        }
        for at, (camera, kind) in enumerate(cameras.items()):
            numbers = frame_number(at, number, steps)
            if kind == "image":
                columns[camera] = [{"bytes": _png(x), "path": "x.png"} for x in numbered(numbers)]
                continue
            earlier = videos.setdefault(info["video_path"].format(video_key=camera, **fields), [])
            own = place | {"from_timestamp": len(earlier) / 20}
            entry |= {f"videos/{camera}/{key}": value for key, value in own.items() if is_3}
            earlier += numbers.tolist()
        tables.setdefault(info["data_path"].format(**fields), []).append(pa.table(columns))
        episodes.append(entry)
    for path, numbers in videos.items():
        write_video(root / path, numbers, gop=5)
    for path, parts in tables.items():
        _write_table(root / path, pa.concat_tables(parts))
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    if is_3:
        tasks = pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})
        _write_table(root / "meta/tasks.parquet", tasks)
        _write_table(
            root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes)
        )
    else:
        tasks = [{"task_index": number, "task": text} for number, text in enumerate(TASKS)]
        for name, rows in ("tasks", tasks), ("episodes", episodes):
            (root / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in rows))
    return root


def _png(image):
    Image.fromarray(image).save(buffer := BytesIO(), "png")
    return buffer.getvalue()


def _write_table(file, table):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file, row_group_size=9)
