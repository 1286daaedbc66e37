"""Recognising the latents and text embeddings that kohya's sd-scripts cache beside each image."""

import re
import zipfile
from contextlib import suppress

from ...images.signatures import SUFFIXES
from ...io.remote import peek
from .files import Listing

CACHE = "a trainer's cache of its image"

# Such as a.npz, a_1024x0768_sdxl.npz, a_te_outputs.npz and a_flux_te.npz, for a.jpg.
_ENDING = re.compile(r"(_\d+x\d+_[a-z\d]+|_te_outputs|_[a-z\d]+_te)\.npz$")


def find_caches(listing: Listing) -> list[str]:
    """Return the .npz files that are named after an image, and are such a cache."""
    arrays = listing.with_suffix(".npz")
    stems = {x.rpartition(".")[0] for x in listing.with_suffix(*SUFFIXES)} if arrays else set()
    caches = [x for x in arrays if (match := _ENDING.search(x)) and x[: match.start()] in stems]
    # With the image's own name, it may as well be an episode that has a preview.
    plain = [path for path in arrays if path.removesuffix(".npz") in stems]
    return caches + plain if plain and _has_latents(listing, plain[0]) else caches


def _has_latents(listing: Listing, path: str) -> bool:
    with (
        suppress(OSError, zipfile.BadZipFile),
        peek(listing.root / path) as opened,
        zipfile.ZipFile(opened) as archive,
    ):
        return {"latents", "crop"} <= {re.split(r"[_.]", x)[0] for x in archive.namelist()}
    return False
