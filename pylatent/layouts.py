"""The member names that World Models projects give the arrays of an episode."""

from typing import NamedTuple


class Layout(NamedTuple):
    frames: str
    # From the names that export writes to this layout's own.
    side_arrays: dict[str, str]


LAYOUTS = {
    "zhoubin": Layout("sx", {"actions": "ax", "rewards": "rx", "dones": "dx"}),
    "ctallec": Layout(
        "observations", {"actions": "actions", "rewards": "rewards", "dones": "terminals"}
    ),
    "hardmaru": Layout("obs", {"actions": "action"}),
}
