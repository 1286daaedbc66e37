""".npz and HDF5 files: several named arrays, of which one has the images."""

from abc import abstractmethod
from collections.abc import Mapping

from ...common.accounting import OTHER_ARRAY, Tally, tally_of
from ...common.rows import Arrays
from ..dataset import Dataset
from ..formats import hdf5, npz
from ..listing.files import Listing
from ..listing.splits import by_split, choose
from ..options import Options
from .input import ArrayInput, settle
from .labels import choose_arrays
from .storage import StoredArray


class Container(ArrayInput):
    @abstractmethod
    def find_arrays(self) -> Mapping[str, StoredArray]: ...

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
        with self.naming_the_file():
            shapes = {name: array.shape for name, array in self.find_arrays().items()}
            chosen = choose_arrays(shapes, self.options)
        return tally_of(OTHER_ARRAY, (f"{self.path}/{n}" for n in shapes if n not in chosen))

    @classmethod
    def open_all(cls, listing: Listing, paths: list[str], options: Options) -> Dataset:
        splits = by_split(paths := listing.and_broken_links(paths))
        chosen = choose(listing.source, paths, splits, options.split)
        inputs = [cls(listing.root / path, path, options) for path in chosen]
        return settle(listing.source, inputs, list(splits))


def find_npz(listing: Listing, options: Options) -> list[str]:
    return listing.ending_in(".npz")


class NpzFile(Container):
    format = "npz"

    def find_arrays(self) -> Mapping[str, StoredArray]:
        return npz.locate_arrays(self.file)


def find_hdf5(listing: Listing, options: Options) -> list[str]:
    return listing.ending_in(".h5", ".hdf5", ".hdf", ".he5")


class Hdf5File(Container):
    format = "hdf5"

    def find_arrays(self) -> Mapping[str, StoredArray]:
        return hdf5.locate_arrays(self.file)
