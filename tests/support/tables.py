"""Tables for tests, written by Hugging Face's `datasets` or as img2dataset writes them."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import random_images
from sources import picture

os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
import datasets

CLASSES = ["dog", "cat", "ant"]


def pixels(seeds):
    """What `picture` encodes for each seed."""
    return [random_images(4, 4, 3, seed=seed).tolist() for seed in seeds]


def photos(seeds, **columns):
    """A dataset whose label is the seed modulo 4, less one."""
    data = datasets.Dataset.from_dict(
        {
            "image": [{"bytes": picture(seed), "path": f"{seed}.png"} for seed in seeds],
            "label": [seed % 4 - 1 for seed in seeds],
            "text": [f"n° {seed}" for seed in seeds],
            **columns,
        }
    )
    data = data.cast_column("image", datasets.Image())
    return data.cast_column("label", datasets.ClassLabel(names=CLASSES))


def write_table(file, columns, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), file, **options)
    return file


def write_img2dataset(file, seeds):
    """A seed of None is a download that failed."""
    return write_table(
        file,
        {
            "caption": [f"n° {seed}" for seed in seeds],
            "url": [f"https://example.invalid/{row}" for row in range(len(seeds))],
            "key": [f"{row:09}" for row in range(len(seeds))],
            "status": ["failed_to_download" if seed is None else "success" for seed in seeds],
            "error_message": pa.array(["404" if x is None else None for x in seeds], pa.string()),
            "width": pa.array([None if seed is None else 4 for seed in seeds], pa.int32()),
            "jpg": pa.array([None if x is None else picture(x) for x in seeds], pa.binary()),
        },
        row_group_size=2,
    )
