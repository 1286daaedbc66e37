"""Making the pipeline cut its units at known rows, with no clock, and seeing what it stored."""

import time

from helpers import random_images
from sources import picture, tar, write

from pylatent.extraction import pipeline
from pylatent.extraction import write as write_stage


def cut_after_every_batch(monkeypatch):
    collect = pipeline._collect

    def paced(encoded):
        for batch, latents in encoded:
            yield batch, latents
            deadline = time.monotonic() + 2  # the run may have ended
            while batch.unit._rows_cut < batch.unit.encoded - 1 and time.monotonic() < deadline:
                time.sleep(0.001)

    monkeypatch.setattr(pipeline, "SHARD_SECONDS", 0)
    monkeypatch.setattr(pipeline, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(pipeline, "_collect", lambda items, *rest: collect(paced(items), *rest))


def watch_shards(monkeypatch):
    """Return a list that gets each shard that is written, as (path, start, stop) for each piece."""
    shards, write_shard = [], write_stage.write_shard

    def watched(destination, parts):
        name, pieces = write_shard(destination, parts)
        shards.append([*zip(pieces["path"], pieces["start"], pieces["stop"], strict=True)])
        return name, pieces

    monkeypatch.setattr(write_stage, "write_shard", watched)
    return shards


def write_tars(folder, lengths):
    """Write tars of 4x4 images, each labelled with its number. Return the pixels by id."""
    images = {}
    for number, length in enumerate(lengths):
        name, members = f"shard-{number:03}.tar", {}
        for row in range(length):
            seed = 1000 * number + row
            members |= {f"{row:03}.png": picture(seed), f"{row:03}.cls": b"%d" % row}
            images[f"{name}:{row:03}"] = random_images(4, 4, 3, seed=seed).tolist()
        write(folder / name, tar(members))
    return images
