"""A store's columns, as users index them."""

import functools
from typing import Any

import numpy as np

from ..common.ragged import ragged, reshaped
from ..common.rows import Array, Int64s, Rows, row_numbers
from ..errors import PylatentError
from .access import Access, Column
from .files import damaged


class Field(Column):
    """One column of a store. Indexing reads the chosen rows into a new NumPy array."""

    def __init__(self, access: Access, name: str) -> None:
        manifest = access.version.manifest
        column = (manifest["label_fields"] | manifest["fields"])[name]
        self.name, self.is_text = name, column["dtype"] == "str"
        group = "" if name in manifest["fields"] else "texts/" if self.is_text else "labels/"
        dtype = np.dtype(object if self.is_text else column["dtype"])
        super().__init__(access, group + name, dtype, column["shape"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Field, (self._access, self.name)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Rows | tuple[Any, ...]) -> Array:
        if (values := self._try(key)) is not None:
            return values if values.ndim else values[()]
        rows, *others = key if isinstance(key, tuple) else (key,)
        if rows is Ellipsis:
            return self[:][key]
        if isinstance(rows, slice) or not others:
            return self.take(rows)[(slice(None), *others) if others else ()]
        # Through an index array, so that it pairs up with any other as it does in NumPy.
        numbers = row_numbers(rows, len(self))
        return self.take(numbers.ravel())[np.arange(numbers.size).reshape(numbers.shape), *others]

    stack = Column.take

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<Field {self.name}: {self.dtype} {self.shape}>"


class RaggedField:
    """A column of latents whose rows differ in shape, as with buckets.

    An integer reads one row as a NumPy array. A slice, list or mask reads a list of them.
    """

    is_text = False

    def __init__(self, access: Access, name: str) -> None:
        column = access.version.manifest["fields"][name]
        self._access, self.name, self.dtype = access, name, np.dtype(column["dtype"])
        self.shape = (access.rows, *column["shape"])  # with None for each axis that varies
        self._flat = Column(access, f"ragged/{name}", np.dtype(object), (), self.dtype)
        self._shapes = Column(
            access, f"ragged/{name}_shapes", np.dtype(np.int64), [len(column["shape"])]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RaggedField, (self._access, self.name)

    def __len__(self) -> int:
        return self._access.rows

    @functools.cached_property
    def shapes(self) -> Int64s:
        """Each row's shape, found without reading any latents."""
        return self.shapes_of(slice(None))

    def shapes_of(self, rows: Rows) -> Int64s:
        """Return those rows' shapes, without keeping them."""
        return self._shapes.take(rows)

    def varying_sides(self, rows: Rows) -> Int64s:
        """Return those rows' shapes, with only the axes that vary."""
        return self.shapes_of(rows)[..., [side is None for side in self.shape[1:]]]

    def take(self, rows: Rows) -> Array:
        """Read rows into an array of objects, each an array. For an integer it has no axes."""
        flat, shapes = self._flat.take(rows), self._shapes.take(rows)
        try:
            column = reshaped(flat.ravel(), shapes.reshape(flat.size, len(self.shape) - 1))
        except ValueError as error:
            raise damaged(self._access.folder, f"a shape of {self.name} does not fit") from error
        return column.reshape(flat.shape)

    def __getitem__(self, key: Rows | tuple[Any, ...]) -> Any:
        rows, *others = key if isinstance(key, tuple) else (key,)
        column = self.take(rows)
        return ragged(row[*others] for row in column.flat).reshape(column.shape).tolist()

    def stack(self, rows: slice) -> Array:
        """Read rows of one shape, such as an episode's, into one array."""
        if not len(shapes := self.shapes_of(rows)):
            usual = self._access.version.manifest["fields"][self.name]["usual_shape"]
            return np.empty((0, *usual), self.dtype)
        if (shapes != shapes[0]).any():
            raise PylatentError(
                f"{self._access.folder}: the rows of {self.name} differ in shape, so they make no "
                "array. Read them one by one, or in the batches of `store.batch_sampler`."
            )
        return np.stack(self[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.stack(slice(None)), dtype)

    def __repr__(self) -> str:
        return f"<Field {self.name}: {self.dtype} {self.shape}>"


def open_field(access: Access, name: str) -> Field | RaggedField:
    """Return the column of latents or labels that has this name."""
    column = access.version.manifest["fields"].get(name)
    return (RaggedField if column and None in column["shape"] else Field)(access, name)
