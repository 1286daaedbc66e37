"""`extract`: from its arguments to a session."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ..common import accounting
from ..common.episodes import check_action_order
from ..common.messages import notes_log
from ..common.progress import status
from ..common.threads import serial_if_forked
from ..datasets import Dataset
from ..datasets.opening import check_source
from ..errors import PylatentError, failed
from ..images.buckets import BUCKET_OPTIONS
from ..images.fit import Size
from ..io.locations import locate, wrap_outages
from ..models import Model
from ..models.inference.prepare import check_copies_stand_alone
from ..models.outputs import Fields
from ..store import Store
from ..store.manifest import with_last_run
from ..store.versions import newest_number
from ..store.writing.base import check_folder
from .distributed import ray_actors
from .job import failure_messages
from .options.arguments import Name, Source, as_dataset, check_float32, cpu_eval_model
from .options.augment import find_views
from .options.devices import Devices, announce, find_share, local_devices
from .options.model import as_model, stored_origins
from .options.settings import Settings
from .record import new_manifest
from .session import Session, Unskippable


@wrap_outages()
def extract(
    source: Source,
    model: Model | Name,
    out: Name,
    *,
    devices: Devices | None = None,
    ray: str | None = None,
    share: str | None = None,
    precision: str = "fp32",
    store_dtype: str = "float32",
    batch_size: int | None = None,
    compile: bool = False,
    size: Size | None = None,
    fit: str | None = None,
    channel_order: str | None = None,
    fields: Fields | None = None,
    normalize: bool | None = None,
    views: int | str | Sequence[str] | None = None,
    cutout: int | None = None,
    seed: int = 0,
    weights: Name | None = None,
    group_norm: bool | None = None,
    action_order: str | None = None,
    overwrite: bool = False,
    prune: bool = False,
    allow_skips: bool = False,
    quiet: bool = False,
    **source_options: Any,
) -> Store:
    """Encode every image of `source` into the store `out`, and return it.

    Running it again encodes only what is missing or has changed. An input that cannot be read does
    not stop the others, but is an error at the end unless `allow_skips` is set. `overwrite` starts
    an existing store afresh; a folder of other files is refused even then. Stored rows of files
    that have gone are an error, unless `prune` allows dropping them.

    `action_order` says which of frame t and action t came first in the source's episodes:
    "frame-first" or "action-first".

    `compile` runs the model through torch.compile, if that passes the self-check.

    Under torchrun or Slurm each rank encodes its share, unless `share` is "0/1". The store that a
    rank gets can be read once the last rank has ended.

    A hub's model is loaded at the commit that the store records, unless `overwrite` is set.
    `weights`, `group_norm`, `fields` and `normalize` are as for `load_model`, and `source_options`
    go to `open_dataset`.
    """
    folder, own_share = locate(out), find_share(share)
    check_folder(folder)
    is_loaded = isinstance(model, Model)
    if isinstance(source, str | os.PathLike) and not (is_loaded or source_options.get("download")):
        check_source(source)  # before a large model is loaded
    check_action_order(action_order)
    if ray and own_share.rank.world_size > 1:
        raise PylatentError("`ray`: needs one process, not ranks. Run it once, with `share='0/1'`.")
    if share is None:
        announce(own_share)
    threads = torch.get_num_threads()
    with serial_if_forked(), ExitStack() as stack:
        with status("Loading the model", quiet):
            options = {"weights": weights, "group_norm": group_norm}
            network, origin = as_model(model, options, () if overwrite else stored_origins(folder))
            network = network.with_outputs(fields, normalize)
        if ray:
            chosen: tuple[str, ...] = (stack.enter_context(ray_actors.connected(ray, devices)),)
        else:
            own_gpu = network.device if network.device.type == "cuda" else None
            chosen = local_devices(own_gpu if devices is None else devices, own_share)
        settings = Settings(
            devices=chosen,
            ray=ray,
            share=own_share.rank,
            share_origin=own_share.origin,
            precision=precision,
            store_dtype=store_dtype,
            batch_size=batch_size,
            compile=bool(compile),
            threads=threads,
            overwrite=bool(overwrite),
            allow_skips=bool(allow_skips),
            prune=bool(prune),
            action_order=action_order,
        )
        check_float32(network)
        # The resize rule is the model's, but for what these options or an open dataset say.
        buckets = {name: source_options.get(name) for name in BUCKET_OPTIONS}
        network = network.fitted(size, fit, channel_order, **buckets)
        if isinstance(source, Dataset):  # the model's rule has them now
            source_options = {k: v for k, v in source_options.items() if k not in buckets}
        with status("Listing files", quiet):
            dataset, reopening = as_dataset(source, source_options)
        dataset = dataset.fitted_to(network.input.fitting)
        # Tried on the model's own device, since it may run nowhere else.
        network = network.with_fitting(dataset.fitting)
        check_copies_stand_alone(network)
        network = cpu_eval_model(network)
        if action_order and not dataset.has_episodes:
            raise PylatentError(
                f"{dataset.source or 'array'}: is read as {dataset.format}, which has no actions. "
                "Leave out `action_order`."
            )
        augmented = find_views(views, cutout, seed, network.input)
        if dataset.cameras and (augmented or dataset.fitting.buckets):
            raise PylatentError(
                f"{dataset.source}: has several cameras, which take neither `views` nor buckets. "
                f"Choose one of {', '.join(dataset.cameras)} with `key`."
            )
        wanted = new_manifest(dataset, network, settings, augmented, reopening, origin)
        session = Session(folder, dataset, network, augmented, settings, wanted)
        blocking = session.run(quiet)
    if blocking:
        outcome = _about_skipping(session.unskippable, own_share.rank.world_size > 1)
        if newest_number(folder) >= 0:
            outcome += " Until then, readers see its last finished version."
        raise failed(failure_messages(blocking), outcome)
    store = Store(folder)
    if session.entry not in store.manifest["runs"][-1:]:  # other ranks record theirs too
        store.manifest = with_last_run(store.manifest, session.entry)
    unasked = {k: v for k, v in store.manifest["ignored"].items() if k not in accounting.EXPECTED}
    for line in () if quiet else accounting.describe(unasked, None):
        notes_log.warning("%s", line)
    return store


def _about_skipping(unskippable: Unskippable | None, is_rank: bool) -> str:
    """Say what a run's failures have left undone, and whether `allow_skips` would finish it."""
    stored = f" {'The rest of this share' if is_rank else 'All else'} is stored;"
    if unskippable is None:
        return (
            f"{stored} `allow_skips=True` skips it, unless that loses stored rows or leaves none."
        )
    if not (paths := sorted({failure.path for failure in unskippable.failures})):
        return f"{stored} `allow_skips=True` finishes without it."
    more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    return f" Skipping {paths[0]}{more} would {unskippable.effect}, so the store is unfinished."
