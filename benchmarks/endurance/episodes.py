"""Sources of any length, made of the example frames."""

import zipfile
from pathlib import Path

import numpy as np
import numpy.typing as npt

import pylatent

EXAMPLES = Path(__file__).parents[2] / "examples"


def write_episode(file: Path, frames: int, seed: int) -> None:
    """Write example frames in a random order, deflating them on the way."""
    pool: npt.NDArray[np.uint8] = pylatent.open_dataset(EXAMPLES / "rollouts")[:]
    picks = np.random.default_rng(seed).integers(len(pool), size=frames)
    header = {"descr": "|u1", "fortran_order": False, "shape": (frames, *pool.shape[1:])}
    file.parent.mkdir(exist_ok=True)
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("obs.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for start in range(0, frames, 1000):
            member.write(pool[picks[start : start + 1000]].tobytes())
