"""Cut examples/rollouts from a folder of CarRacing rollouts.

python examples/make_examples.py ROLLOUTS
"""

from pathlib import Path

import numpy as np
import typer

HERE = Path(__file__).parent


def cut_episodes(rollouts: Path) -> None:
    (HERE / "rollouts").mkdir(exist_ok=True)
    for file, frames in zip(sorted(rollouts.glob("*.npz")), (160, 96), strict=False):
        with np.load(file) as episode:
            arrays = {name: episode[name][100 : 100 + frames] for name in episode}
        np.savez_compressed(HERE / "rollouts" / file.name, **arrays)


if __name__ == "__main__":
    typer.run(cut_episodes)
