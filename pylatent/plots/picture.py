"""`show`: choosing the picture, and saving it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.tensors import Images
from ..datasets import Dataset, open_dataset
from ..datasets.listing.patterns import Pattern
from ..datasets.loader.ebm import EbmRecipe
from ..errors import PylatentError
from ..io.atomic import open_atomic
from ..io.files import local_path
from ..io.locations import Location, locate
from ..io.remote import find_path
from ..kernels import Preprocess
from ..models import Model, load_model
from ..models.base import Autoencoder
from ..store import Store, open_store
from ..store.files import MANIFEST, SHARDS
from .stores import KINDS, first_field, store_model, store_source, usual_kind

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")
MAX_LINES = 100
# Names such as "$5" are text, whatever the user's matplotlibrc says.
_STYLE = {"text.parse_math": False, "font.size": 9}

PathLike = str | os.PathLike[str]


def show(
    what: PathLike | Dataset | Store,
    out: PathLike | None = None,
    *,
    model: PathLike | Model | None = None,
    transform: Preprocess | EbmRecipe | None = None,
    rows: int | None = None,
    columns: int | None = None,
    seed: int = 0,
    kind: str | None = None,
    source: PathLike | Dataset | Images | None = None,
    **source_options: Any,
) -> "Figure":
    """Draw a source's samples, their reconstructions by `model`, or a store; save it if asked.

    `transform`'s augmentation is shown and its scaling undone. `source_options` go to
    `open_dataset`. A store's `kind` of picture is "decoded", "episodes", "neighbours" or
    "statistics". Its `model` and its `source` are by default those that its manifest names.
    """
    # Late, since Matplotlib takes a while to import.
    from matplotlib import style

    from .captions import installed_fonts
    from .samples import reconstruction_figure, sample_figure

    file = None if out is None else local_path(out)
    if file and file.suffix.lower() not in SUFFIXES:
        raise PylatentError(f"{file}: is not a picture's name. End it in {', '.join(SUFFIXES)}.")
    for option, count in ("rows", rows), ("columns", columns):
        if count is not None and not 1 <= count <= MAX_LINES:
            raise PylatentError(f"`{option}={count}`: is out of range. Give 1 to {MAX_LINES}.")
    if not isinstance(transform, Preprocess | EbmRecipe | None):
        raise TypeError("show: transform must be a Preprocess or an EbmRecipe, to be undone")
    seed = int(seed) % 2**64
    with style.context(["default", _STYLE, {"font.family": installed_fonts()}]):
        if isinstance(what, str | os.PathLike) and _is_store(locate(what)):
            what = open_store(what)
        if isinstance(what, Store):
            if transform is not None or source_options:
                raise PylatentError(
                    f"{what.path}: is a store, whose images are already encoded. Leave out the "
                    "augmentation and the source's options, or show the source."
                )
            figure = _store_figure(what, file, kind, model, source, rows, columns, seed)
        elif kind is not None or source is not None:
            raise PylatentError(f"`{'kind' if kind else 'source'}`: is for a store. Leave it out.")
        else:
            if isinstance(what, Dataset) and source_options:
                raise TypeError(f"show: {min(source_options)} is for a path, not an open dataset")
            data = what if isinstance(what, Dataset) else open_dataset(what, **source_options)
            if not len(data):
                raise PylatentError(f"{data.source or 'array'}: holds no images. Name a source.")
            if file:
                _check_outside_source(file, data)
            if isinstance(transform, EbmRecipe):
                transform = transform.preprocess
            grid = transform or Preprocess(), columns or 10, seed
            if model is None:
                figure = sample_figure(data, rows, *grid)
            else:
                figure = reconstruction_figure(data, _as_autoencoder(model), rows or 3, *grid)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(file) as opened:
                figure.savefig(opened, format=file.suffix[1:].lower())
    return figure


def _store_figure(
    store: Store,
    file: Path | None,
    kind: str | None,
    model: PathLike | Model | None,
    source: PathLike | Dataset | Images | None,
    rows: int | None,
    columns: int | None,
    seed: int,
) -> "Figure":
    from .decoded import decoded_figure
    from .episodes import episode_figure
    from .latents import store_figure
    from .neighbours import embedding_field, neighbour_figure

    if not len(store):
        raise PylatentError(f"{store.path}: has no rows, so there is nothing to show.")
    kind = kind or usual_kind(store, model is not None, source is not None)
    if kind not in KINDS:
        raise PylatentError(f"`kind={kind!r}`: is not known. Use one of {', '.join(KINDS)}.")
    if source is not None and kind not in ("episodes", "neighbours"):
        raise PylatentError(f"`source`: does nothing with `kind={kind!r}`. Leave it out.")
    if kind in ("decoded", "episodes"):
        if first_field(store, "mu") not in store.fields:
            raise PylatentError(
                f"{store.path}: holds {', '.join(store.fields)}, but only an autoencoder's mu "
                "can be decoded. Draw `kind='neighbours'`."
            )
        decoder = _as_autoencoder(store_model(store, model))
        if kind == "episodes":
            data = store_source(store, source)
            return episode_figure(store, data, decoder, rows or 2, columns or 8, seed)
        return decoded_figure(store, decoder, rows or 2, columns or 4, seed)
    if model is not None:
        store_model(store, model)
    if kind == "statistics":
        return store_figure(store, seed)
    if not (field := embedding_field(store)):
        raise PylatentError(
            f"{store.path}: its rows differ in shape, so they have no cosine. Use another `kind`."
        )
    data = store_source(store, source)
    if file:
        _check_outside_source(file, data)
    return neighbour_figure(store, field, data, rows or 4, columns or 6, seed)


def _is_store(folder: Location) -> bool:
    return bool(find_path(folder / MANIFEST) and find_path(folder / SHARDS))


def _as_autoencoder(model: PathLike | Model) -> Autoencoder:
    loaded = model if isinstance(model, Model) else load_model(model)
    if not isinstance(loaded, Autoencoder):
        raise PylatentError(
            f"{loaded.file or 'model'}: is a {loaded.architecture} model, which has no decoder "
            "back to its input. Name a VAE, or extract with it and show the store."
        )
    return loaded


def _check_outside_source(file: Path, data: Dataset) -> None:
    """Raise if the picture would replace one of the source's images, or be read as one."""
    reads_loose_images = data.is_encoded and data.format != "tfrecords"
    if not (reads_loose_images and isinstance(data.source, Path)):
        return
    path, images = file.parent.resolve() / file.name, data.source.resolve()
    if path.is_relative_to(images) and (
        not data.pattern or Pattern(data.pattern).matches(str(path.relative_to(images)))
    ):
        raise PylatentError(f"{file}: would be among the source's images. Give `out` another path.")
