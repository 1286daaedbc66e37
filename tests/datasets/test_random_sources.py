"""Seeded random trees of files, with random edits between runs."""

import gzip
import lzma
import os
import random
import shutil
import time

import pytest
from helpers import counts, pixel_model, snapshot, stored_images
from sources import decoded, picture, tar, write, zipped

from pylatent import PylatentError, extract, verify

CLASSES = ["ant", "bee", "cat", "dög"]
PACKERS = {
    ".tar": tar,
    ".tgz": lambda members: gzip.compress(tar(members), mtime=0),
    ".tar.xz": lambda members: lzma.compress(tar(members)),
    ".zip": zipped,
}


class Tree:
    """A source, and what must become of each file in it. A file is ("image", seed) or the like."""

    def __init__(self, root, seed):
        self.root, self.random, self.files, self.count = root, random.Random(seed), {}, 0
        for name in CLASSES[2:]:  # these stay, so that it is always the same source
            self.put(f"{name}/first.bmp", self.image())
        for _ in range(8):
            self.add()

    def number(self):
        self.count += 1
        return self.count

    def image(self):
        return "image", self.number()

    def new_file(self):
        stem = f"{self.random.choice(CLASSES)}/{self.random.choice(['', 'deep/'])}f {self.number()}"
        suffix, file = self.random.choice(
            [
                *((suffix, self.image()) for suffix in (".bmp", ".BMP", ".v2.bmp", ".7.bmp", "")),
                (".bmp", ("damaged", 0)),
                (".md", ("ignored", 0)),
                ("-mask.bmp", ("ignored", 0)),
                ("/.hidden.bmp", ("ignored", 0)),
            ]
        )
        # A folder with nothing but hidden files would be a class with no images.
        return (f"cat/{stem}" if "hidden" in suffix else stem) + suffix, file

    def put(self, path, file):
        def content(kind, value):
            if kind in PACKERS:
                return PACKERS[kind]({name: content(*member) for name, member in value.items()})
            return picture(value, "BMP") if kind == "image" else b"not an image"

        self.files[path] = file
        os.utime(write(self.root / path, content(*file)), (1, 1))

    def pick(self, kind=None):
        paths = [p for p, (k, _) in self.files.items() if "first" not in p and kind in (None, k)]
        return self.random.choice(paths) if paths else None

    def add(self):
        if self.random.random() < 0.7:
            self.put(*self.new_file())
            return
        members = dict(self.new_file() for _ in range(self.random.randint(0, 4)))
        members[f"cat/f {self.number()}.bmp"] = self.image()
        suffix = self.random.choice(list(PACKERS))
        self.put(f"pack{self.number()}x{suffix}", (suffix, members))

    def remove(self):
        if path := self.pick():
            del self.files[path]
            (self.root / path).unlink()

    def replace(self):
        if path := self.pick("image"):
            self.put(path, self.image())

    def repack(self):
        if path := self.pick(self.random.choice(list(PACKERS))):
            suffix, members = self.files[path]
            self.put(path, (suffix, members | {list(members)[-1]: self.image()}))

    def swap(self):
        first, second = self.pick("image"), self.pick("image")
        if first != second:
            (self.root / first).rename(spare := self.root / "spare")
            (self.root / second).rename(self.root / first)
            spare.rename(self.root / second)
            self.files[first], self.files[second] = self.files[second], self.files[first]

    def copy(self):
        spare = self.root.rename(self.root.with_name("spare"))
        shutil.copytree(spare, self.root)
        shutil.rmtree(spare)

    def edit(self):
        time.sleep(0.02)  # the clock that stamps files ticks only every few milliseconds
        edits = self.add, self.remove, self.replace, self.repack, self.swap, self.copy
        for edit in self.random.choices(edits, k=4):
            edit()

    def leaves(self):
        """Each file or member: its archive or path, its class, its kind and its seed."""
        for path, (kind, value) in self.files.items():
            for name, file in value.items() if kind in PACKERS else [(path, (kind, value))]:
                yield path, name.partition("/")[0], *file


@pytest.mark.parametrize("seed", range(25))
def test_every_file_is_accounted_for_and_a_rerun_equals_a_clean_run(tmp_path, seed):
    tree, model, out = Tree(tmp_path / "in", seed), pixel_model(), tmp_path / "out"
    options, stored = {"exclude": "*-mask.bmp", "allow_skips": True}, set()
    for step in range(4):
        if stored - tree.files.keys():
            before = snapshot(out)
            with pytest.raises(PylatentError, match=f"of {len(stored - tree.files.keys())} file"):
                extract(tree.root, model, out, **options)
            assert snapshot(out) == before
        store = extract(tree.root, model, out, prune=bool(stored - tree.files.keys()), **options)
        manifest, images, leaves = store.manifest, stored_images(store), list(tree.leaves())

        classes = [manifest["classes"][label] for label in store["labels"][:]]
        owners = [name.partition(":")[0] for name in images]
        assert sorted(zip(owners, classes, images.values(), strict=True)) == sorted(
            (path, name, decoded(picture(value)).tolist())
            for path, name, kind, value in leaves
            if kind == "image"
        )
        kinds = [kind for _, _, kind, _ in leaves]
        assert len(manifest["failures"]) == kinds.count("damaged")
        assert sum(counts(manifest["ignored"]).values()) == kinds.count("ignored")

        clean = extract(tree.root, model, tmp_path / f"clean{step}", **options)
        assert list(images.items()) == list(stored_images(clean).items())
        for member in "classes", "failures", "ignored":
            assert manifest[member] == clean.manifest[member]
        verify(store, model=model)
        stored = set(owners)
        tree.edit()
