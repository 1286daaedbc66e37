"""The input for files of several named arrays, such as .npz and HDF5."""

from abc import abstractmethod
from collections.abc import Mapping

from ...common.accounting import OTHER_ARRAY, Tally, tally_of
from ...common.rows import Arrays
from .input import ArrayInput
from .labels import choose_arrays
from .storage import StoredArray

CONTAINER_OPTIONS = ("key", "label_key", "layout", "pixel_range")


class Container(ArrayInput):
    """A file in which the options, or else names and shapes, show the images and the labels."""

    @abstractmethod
    def find_arrays(self) -> Mapping[str, StoredArray]:
        """Return where each of its arrays is."""

    def _chosen(self) -> list[StoredArray]:
        arrays = self.find_arrays()
        shapes = {name: array.shape for name, array in arrays.items()}
        return [arrays[name] for name in choose_arrays(shapes, self.options) if name is not None]

    def find_frames(self) -> StoredArray:
        return self._chosen()[0]

    def find_labels(self) -> Arrays:
        _, *labels = self._chosen()
        return {"labels": labels[0].whole()} if labels else {}

    def unread(self) -> Tally:
        with self.file.wrap_errors():
            shapes = {name: array.shape for name, array in self.find_arrays().items()}
            chosen = choose_arrays(shapes, self.options)
        return tally_of(OTHER_ARRAY, (f"{self.path}/{n}" for n in shapes if n not in chosen))
