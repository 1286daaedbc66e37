"""A source whose right store is known without pylatent: each image's pixels say which it is."""

import io
import random
import re
import tarfile
from functools import cache
from typing import NamedTuple

import torch
from PIL import Image

import pylatent
from pylatent.models import Model
from pylatent.store import Store

from ..server import file_system

_FIRST_IMAGES = 7


class Row(NamedTuple):
    """All that a store says of an image."""

    number_in_id: int
    number: int
    edition: int
    recipe: int
    label: int


State = tuple[Row, ...]


class _Copy(torch.nn.Module):
    """Gives an image's number and edition, and then its own one weight."""

    def __init__(self, recipe: int) -> None:
        super().__init__()
        self.recipe = torch.nn.Parameter(torch.tensor([[float(recipe)]]))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([images[:, :2, 0, 0] * 255, self.recipe.expand(len(images), 1)], 1)


@cache
def model_of(recipe: int) -> Model:
    """Return the model that marks its rows with that number."""
    return pylatent.wrap_module(_Copy(recipe), 4)


def read_state(store: Store) -> State:
    """Read every row of a store."""
    numbers = (int(re.findall(r"image(\d+)", name)[0]) for name in store.ids)
    values, labels = store["features"][:].round().astype(int).tolist(), store["labels"][:].tolist()
    return tuple(
        Row(x, y[0], y[1], y[2], z) for x, y, z in zip(numbers, values, labels, strict=True)
    )


class Source:
    """Images in groups, each of which is a class's folder or a tar shard."""

    def __init__(self, location: str, has_tars: bool, draws: random.Random) -> None:
        self.location, self._has_tars, self._draws = location, has_tars, draws
        self._editions: dict[int, dict[int, int]] = {98: {}, 99: {}}  # by group and image
        self._count = self._label_shift = 0
        for number in range(_FIRST_IMAGES):
            self._editions[98 + number % 2][self._new_number()] = 0
        for group, images in self._editions.items():
            self._write(group, *images)

    def state(self, recipe: int) -> State:
        """Return the rows that a store of the present source must have, in order."""
        return tuple(
            Row(number, number, edition, recipe, self._label(group))
            for group, images in sorted(self._editions.items())
            for number, edition in images.items()
        )

    def add(self) -> None:
        """Add a few images."""
        group = self._draws.choice(list(self._editions))
        added = dict.fromkeys((self._new_number() for _ in range(self._draws.randint(1, 4))), 0)
        self._editions[group] |= added
        self._write(group, *added)

    def edit(self) -> None:
        """Change an image, though not its size."""
        group = self._draws.choice(list(self._editions))
        number = self._draws.choice(list(self._editions[group]))
        self._editions[group][number] += 1
        self._write(group, number)

    def relabel(self) -> None:
        """Change every label. A class that sorts first does that to folders."""
        if self._has_tars:
            self._label_shift += 1
            for group in self._editions:
                self._write(group)
        else:
            group, number = min(self._editions) - 1, self._new_number()
            self._editions[group] = {number: 0}
            self._write(group, number)

    def remove(self) -> None:
        """Delete an image, but never a group's last."""
        group, images = max(self._editions.items(), key=lambda item: len(item[1]))
        if len(images) > 1:
            del images[number := self._draws.choice(list(images))]
            if self._has_tars:
                self._write(group)
            else:
                file_system(self.location).rm_file(f"{self.location}/{group}/image{number:03}.png")

    def _new_number(self) -> int:
        self._count += 1
        return self._count

    def _label(self, group: int) -> int:
        return group + self._label_shift if self._has_tars else sorted(self._editions).index(group)

    def _write(self, group: int, *changed: int) -> None:
        images, write = self._editions[group], file_system(self.location).pipe_file
        if not self._has_tars:
            for number in changed:
                write(f"{self.location}/{group}/image{number:03}.png", _png(number, images[number]))
            return
        with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as shard:
            for number, edition in images.items():
                parts = {"png": _png(number, edition), "cls": b"%d" % self._label(group)}
                for suffix, data in parts.items():
                    member = tarfile.TarInfo(f"image{number:03}.{suffix}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))
        write(f"{self.location}/{group}.tar", content.getvalue())


def _png(number: int, edition: int) -> bytes:
    Image.new("RGB", (4, 4), (number, edition, 0)).save(
        file := io.BytesIO(), "PNG", compress_level=0
    )
    return file.getvalue()
