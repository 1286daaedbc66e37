"""How world-model projects name and order the arrays of an episode."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import PylatentError

# Which came first: frame t, or action t with its reward and end flag.
FRAME_FIRST, ACTION_FIRST = ACTION_ORDERS = "frame-first", "action-first"


class Layout(NamedTuple):
    """One project's convention for saving an episode. Most are named after its author."""

    frames: str  # the name of the array that holds them, in an .npz file
    # From the names that export writes to this layout's own.
    side_arrays: dict[str, str]
    action_order: str | None  # None where the files do not show it
    before_action: tuple[str, ...] = ()  # arrays that go with the action, not with the frame


_USUAL = {"actions": "actions", "rewards": "rewards", "dones": "terminals"}
_DREAMER = {"actions": "action", "rewards": "reward", "dones": "is_last"}
_LEROBOT = {"actions": "action", "rewards": "next.reward", "dones": "next.done"}
_ROBOMIMIC = {"actions": "actions", "rewards": "rewards", "dones": "dones"}

LAYOUTS = {
    "zhoubin": Layout("sx", {"actions": "ax", "rewards": "rx", "dones": "dx"}, FRAME_FIRST),
    "hardmaru": Layout("obs", {"actions": "action"}, FRAME_FIRST),
    "generic": Layout("observations", _USUAL, None),
    "ctallec": Layout("observations", _USUAL, ACTION_FIRST),
    "gymnasium": Layout("observations", _USUAL, FRAME_FIRST),
    "dreamer": Layout("image", _DREAMER, ACTION_FIRST),
    "dreamer-like": Layout("image", _DREAMER, None),
    "video": Layout("", {}, FRAME_FIRST),
    "lerobot": Layout("", _LEROBOT, FRAME_FIRST),
    "robomimic": Layout("", _ROBOMIMIC, FRAME_FIRST),
    "libero": Layout("", _ROBOMIMIC, ACTION_FIRST, ("states",)),
    "minari": Layout("", _ROBOMIMIC | {"dones": "terminations"}, FRAME_FIRST),
}
FRAME_NAMES = tuple(dict.fromkeys(layout.frames for layout in LAYOUTS.values() if layout.frames))

_CTALLEC_FILE = re.compile(r"(^|/)thread_\d+/rollout_\d+\.npz$")


def layout_of_usual_names(file: str, frames: int, actions: int | None) -> str:
    """Return the layout of an episode whose frames are `observations`, as many projects' are.

    ctallec draws its actions beforehand, so it has more of them than frames. An episode that keeps
    its last frame, as Gymnasium's users do, has one fewer.
    """
    if _CTALLEC_FILE.search(file) or (actions is not None and actions > frames):
        return "ctallec"
    return "gymnasium" if actions == frames - 1 else "generic"


def check_action_order(order: str | None) -> None:
    """Raise unless `order` is an action order or None."""
    if order not in (None, *ACTION_ORDERS):
        raise PylatentError(
            f"`action_order={order!r}`: is unknown. Use {FRAME_FIRST} if action t was chosen on "
            f"seeing frame t, or {ACTION_FIRST} if it led to frame t."
        )


def action_order_of(layout: str, stated: Mapping[str, str]) -> str | None:
    """Return the order that the user stated for `layout`, or else the layout's own, if known."""
    return stated.get(layout) or LAYOUTS[layout].action_order


def describe_action_order(layouts: Mapping[str, int], stated: Mapping[str, str]) -> str:
    """Return a summary's line, from the number of episodes in each layout. Videos get none."""
    parts = []
    for name, count in layouts.items():
        if not LAYOUTS[name].side_arrays:
            continue
        order, usual = action_order_of(name, stated), LAYOUTS[name].action_order
        order = order or f"unknown: extract with `action_order` {' or '.join(ACTION_ORDERS)}"
        remark = ", as stated" * (name in stated) + f", not {usual}" * (usual not in (None, order))
        parts.append(f"{order} ({count:,} in the {name} layout{remark})")
    return "; ".join(parts)


def cameras_in(reading: Mapping[str, Any]) -> list[str]:
    """Return the cameras that a recipe's `reading` names, if each has fields of its own."""
    cameras = list(reading.get("cameras", ()))
    return cameras if len(cameras) > 1 and "rows" not in reading else []


def camera_field(camera: str, output: str) -> str:
    """Return the field that holds one of the model's outputs, for one of several cameras or ""."""
    return f"{camera.replace('/', '.')}.{output}" if camera else output
