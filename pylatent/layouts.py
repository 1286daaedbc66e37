"""How World Models projects name and order the arrays of an episode."""

from typing import NamedTuple


class Layout(NamedTuple):
    frames: str
    # From the names that export writes to this layout's own.
    side_arrays: dict[str, str]
    # Whether frame t was taken after action t, with its reward and end flag, instead of before.
    frame_follows_action: bool = False


LAYOUTS = {
    "zhoubin": Layout("sx", {"actions": "ax", "rewards": "rx", "dones": "dx"}),
    "ctallec": Layout(
        "observations",
        {"actions": "actions", "rewards": "rewards", "dones": "terminals"},
        frame_follows_action=True,
    ),
    "hardmaru": Layout("obs", {"actions": "action"}),
}
