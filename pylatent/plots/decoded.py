"""A store's latents, decoded, above their captions."""

import numpy as np
from matplotlib.figure import Figure

from ..common.progress import status
from ..models.base import Autoencoder
from ..store import Store
from .captions import path_caption
from .cards import Card, card_figure, row_card
from .samples import as_image
from .stores import first_field


def decoded_figure(store: Store, model: Autoencoder, rows: int, columns: int, seed: int) -> Figure:
    """Draw the decoded `mu` of random rows, with each one's views side by side."""
    recipe = store.manifest["recipe"]
    views = recipe["views"]["names"][:columns] if store.views else [""]
    in_line = columns // len(views)
    count = min(len(store), rows * in_line)
    picks = np.sort(np.random.default_rng(seed).choice(len(store), count, replace=False)).tolist()
    is_bgr = recipe["preprocessing"]["channel_order"] == "bgr"

    def card(row: int, view: int) -> Card:
        field = store[first_field(store, "mu")]
        mu = field[row, view] if store.views else field[row]
        image = model.decode(mu).detach().float().cpu()
        prefix = f"{views[view]}: " if view else ""
        return row_card(store, row, as_image(image.flip(0) if is_bgr else image), prefix)

    with status("Decoding"):
        lines = [
            [card(row, view) for row in picks[at : at + in_line] for view in range(len(views))]
            for at in range(0, count, in_line)
        ]
    title = f"{path_caption(store.path)}: {count:,} of {len(store):,} rows, decoded"
    if len(views) < (store.views or 0):
        title += f", in {len(views)} of {store.views} views"
    return card_figure(lines, title)
