"""The input for files of several named arrays, such as .npz and HDF5."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping

from ...common.accounting import OTHER_ARRAY, Tally, tally_of
from ...common.rows import Arrays
from ...errors import Ambiguous
from ..format import Options
from .input import ArrayInput
from .storage import StoredArray

_FRAME_WORD = re.compile(r"(?<![a-z])(images?|imgs?|frames|data|x)(?![a-z])", re.IGNORECASE)
_LABEL_WORDS = ("labels", "label", "y", "targets", "target")
CONTAINER_OPTIONS = ("key", "label_key", "layout", "pixel_range")


class Container(ArrayInput):
    """A file in which the options, or else names and shapes, show the images and the labels."""

    @abstractmethod
    def find_arrays(self) -> Mapping[str, StoredArray]:
        """Return where each of its arrays is."""

    def find_frames(self) -> StoredArray:
        arrays = self.find_arrays()
        return arrays[_choose(arrays, self.options)[0]]

    def find_labels(self) -> Arrays:
        arrays = self.find_arrays()
        _, *labels = _choose(arrays, self.options)
        return {"labels": arrays[labels[0]].whole()} if labels else {}

    def unread(self) -> Tally:
        with self.file.wrap_errors():
            arrays = self.find_arrays()
            chosen = _choose(arrays, self.options)
        return tally_of(OTHER_ARRAY, (f"{self.path}/{n}" for n in arrays if n not in chosen))


def _choose(arrays: Mapping[str, StoredArray], options: Options) -> list[str]:
    """Return the name of the frames, then that of their labels if there are any."""

    def listed(names: Iterable[str]) -> str:
        return ", ".join(f"{name} {arrays[name].shape}" for name in list(names)[:8])

    if not arrays:
        raise Ambiguous("holds no plain array or tensor. Save the images as one.")
    for option, name in ("`key`", options.key), ("`label_key`", options.label_key):
        if name is not None and name not in arrays:
            raise Ambiguous(f"has no array {name!r}, but {listed(arrays)}. Check {option}.")
    ranks = [len(options.layout)] if options.layout else [3, 4]
    candidates = [name for name, array in arrays.items() if len(array.shape) in ranks]
    if options.key is None and len(candidates) != 1:
        raise Ambiguous(
            f"holds {listed(candidates or arrays)}. Say which array has the images with `key`."
            if candidates
            else f"holds {listed(arrays)}, but images are {options.layout or '(N, H, W, C)'}. "
            "Check `layout`, or move the file out of the source."
        )
    frames = options.key or candidates[0]
    usual = label_names(frames, True)
    labels = [options.label_key] if options.label_key else [n for n in arrays if n.lower() in usual]
    if len(labels) > 1:
        raise Ambiguous(f"holds {listed(labels)}. Say which has the labels with `label_key`.")
    return [frames, *labels]


def label_names(frames: str, alone: bool) -> set[str]:
    """Return the usual names, in lower case, of the labels of the array named `frames`.

    That is `y_train` for `x_train`, `a_labels` for `a`, and just `labels` if it is `alone`.
    """
    folder, slash, name = frames.lower().rpartition("/")
    paired = {folder + slash + _FRAME_WORD.sub(word, name) for word in _LABEL_WORDS}
    paired |= {f"{frames.lower()}{joint}labels" for joint in "_-"}
    plain = {folder + slash + word for word in _LABEL_WORDS if alone}
    return (paired | plain) - {frames.lower()}
