"""Inferring splits and classes from the folders that hold images."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ....errors import Ambiguous
from ...listing.files import folder_of, name_of
from ...listing.splits import FOLDER_SPLITS, SPLIT_NAMES, split_of_folder

# For each folder that has images: the parts of its path, from the current level down.
_Tree = dict[str, list[str]]

# Beside a split, these are not classes.
_BESIDE_SPLITS = re.compile(
    r"(un(label+ed|sup\w*)|samples?|examples?|previews?|pred\w*|assets|docs|figures)[-_]?\d*"
)
_WRAPPERS = frozenset({"data", "dataset", "images", "img", "imgs", "jpegimages"})  # not classes


class Folders(NamedTuple):
    """The classes, and each folder's label and split."""

    classes: list[str]  # sorted as torchvision's ImageFolder sorts them
    labels: dict[str, int]  # by folder
    splits: dict[str, str]  # by folder


def read_folders(
    folders: Iterable[str], empty: Collection[str], levels: tuple[str, ...] | None
) -> Folders:
    """Find the splits and classes of the folders that have images.

    Args:
        empty: folders with no files. One beside classes is a class too, and keeps its number.
        levels: what each level of folders is, if the user has said so.
    """
    tree = {folder: folder.split("/") for folder in sorted(set(folders) - {""})}
    splits, classes = _infer(tree) if levels is None else _from_levels(tree, levels)
    # `classes` has the parts from each folder's class down, so the rest is that class's parent.
    parents = {"/".join(tree[folder][: -len(parts)]) for folder, parts in classes.items()}
    names = {parts[0] for parts in classes.values()}
    # One archive may have an empty folder whose images are in another.
    used = {"/".join(parts[: n + 1]) for parts in tree.values() for n in range(len(parts))}
    names |= {name_of(folder) for folder in set(empty) - used if folder_of(folder) in parents}
    numbers = {name: number for number, name in enumerate(sorted(names))}
    return Folders(list(numbers), {f: numbers[parts[0]] for f, parts in classes.items()}, splits)


def _from_levels(tree: _Tree, levels: tuple[str, ...]) -> tuple[dict[str, str], _Tree]:
    def from_level(kind: str) -> _Tree:
        return _descend(tree, levels.index(kind)) if kind in levels else {}

    splits = {folder: _split_name(parts[0]) for folder, parts in from_level("split").items()}
    return splits, from_level("class")


def _infer(tree: _Tree) -> tuple[dict[str, str], _Tree]:
    """Find splits and then classes, or the reverse, below any folders that only wrap the rest."""
    tree = _strip_wrappers(tree)
    tops = _subtrees(tree)
    if _are_splits(tops):
        splits = {folder: _split_name(parts[0]) for folder, parts in tree.items()}
        return splits, _classes_in_splits(tops)
    inner_splits = {name: _exact_splits(inner) for name, inner in tops.items()}
    if tops and all(inner_splits.values()):
        return {folder: _split_name(p[0]) for folder, p in _descend(tree).items()}, tree
    for name, found in inner_splits.items():
        if len(found) > 1 or (found and not all(map(_tops, tops.values()))):
            other = next(other for other, held in inner_splits.items() if not held)
            raise _ambiguous(f"{name} holds splits, but {other} does not", "any/split/class")
    return {}, {} if len(tops) == 1 and min(tops).lower() in _WRAPPERS else tree


def _are_splits(tops: dict[str, _Tree]) -> bool:
    """Return whether these folders are splits, given what is in each. `train` is a class too."""
    named = {name: split for name in tops if (split := split_of_folder(name))}
    distinct = len(set(named.values()))
    if distinct < 2:  # `freight_train` is a split only beside others like it
        named = {name: split for name, split in named.items() if _is_exact_split(name)}
    others = [name for name in tops if name not in named]
    if not named:
        return False
    inside = {name for split in named for name in _tops(tops[split])}
    decorated = [name for name in named if name.lower() not in FOLDER_SPLITS]
    if decorated and distinct < len(named) and not inside and len(named) >= len(others):
        raise _ambiguous(f"{', '.join(list(named)[:4])} may be splits or classes", "split")
    if all(_BESIDE_SPLITS.fullmatch(name.lower()) for name in others):
        return True
    if distinct > 1 and len(named) >= len(others):
        return True
    similar = [name for name in others if inside & _tops(tops[name])]
    are_flat = not any(_tops(tops[name]) for name in others)
    if distinct > 1 and inside and are_flat:
        return True
    if (len(inside) > 1 and (similar or are_flat)) or inside & set(others):
        pair = f"{min(named)} and {(similar or others)[0]}"
        raise _ambiguous(f"{pair} may be splits or classes", "split/class")
    return False


def _is_exact_split(name: str) -> bool:
    return re.sub(r"20\d\d$", "", name.lower()) in SPLIT_NAMES  # as COCO's val2017


def _exact_splits(tree: _Tree) -> set[str]:
    return {name for name in _tops(tree) if _is_exact_split(name)}


def _classes_in_splits(tops: dict[str, _Tree]) -> _Tree:
    """Find the classes. Beside splits with several, `test/images` and `samples/1` have none."""
    direct = {name for inner in tops.values() if len(_tops(inner)) > 1 for name in _tops(inner)}
    own = {name: _descend(inner, 0) for name, inner in tops.items()}
    own |= {name: _strip_wrappers(sub) for name, sub in own.items() if not _tops(sub) & direct}
    naming = [inner for name, inner in own.items() if split_of_folder(name)]
    several = [inner for inner in naming if len(_tops(inner)) > 1]
    names = {name for inner in several or naming for name in _tops(inner)}
    if not several:
        names = {name for name in names - set(tops) if not split_of_folder(name)}
        names = {name for name in names if name.lower() not in _WRAPPERS}
    classes = {}
    for split, inner in tops.items():
        for folder, parts in inner.items():
            candidates = [own[split].get(folder, []), *(parts[n:] for n in range(len(parts)))]
            if found := next((tail for tail in candidates if tail and tail[0] in names), None):
                classes[folder] = found
    return classes


def _strip_wrappers(tree: _Tree) -> _Tree:
    while len(tops := _tops(tree)) == 1:
        deeper = _descend(tree)
        is_bare = len(deeper) == len(tree)  # no image is directly in it
        is_wrapper = is_bare or len(_tops(deeper)) > 1 or _exact_splits(deeper)
        if _is_exact_split(min(tops)) or not is_wrapper:
            break
        tree = deeper
    return tree


def _tops(tree: _Tree) -> set[str]:
    """Return the names at the current level."""
    return {parts[0] for parts in tree.values() if parts}


def _subtrees(tree: _Tree) -> dict[str, _Tree]:
    tops: dict[str, _Tree] = {}
    for folder, (top, *parts) in tree.items():
        tops.setdefault(top, {})[folder] = parts
    return tops


def _descend(tree: _Tree, levels: int = 1) -> _Tree:
    return {folder: parts[levels:] for folder, parts in tree.items() if parts[levels:]}


def _split_name(folder: str) -> str:
    return split_of_folder(folder) or folder.lower()


def _ambiguous(problem: str, levels: str) -> Ambiguous:
    return Ambiguous(
        f"of its folders, {problem}. Say what each level is, as in `folders={levels!r}` or "
        "`folders='class'`, or leave some out with `exclude`."
    )
