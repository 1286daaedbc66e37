"""A model, given as a name or an object, and how to find it again."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...errors import PylatentError
from ...io.locations import Location
from ...models import Model, load_model
from ...models.names import Name, absolute_name, at_commit, split_hub
from ...models.zoo.hubs import HubModel
from ...store.versions import newest_number
from ...store.writing.base import read_base

Origin = dict[str, Any]  # a manifest's `model`: its name, its options, and any commit of the hub


def as_model(
    model: Model | Name, options: dict[str, Any], stored: Iterable[Origin] = ()
) -> tuple[Model, Origin]:
    """Load `model`, at the commit that a store has for it. Return it, and what loads it again."""
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(model, Model):
        if options:
            raise TypeError(f"{min(options)} is for load_model, and this model is already loaded")
        return model, _origin(model, None, {})
    if not isinstance(model, str | os.PathLike):
        raise TypeError(
            f"model must be a name, or from load_model or wrap_module, got {type(model)}"
        )
    commits = (at_commit(model, origin) for origin in (stored if split_hub(model)[0] else ()))
    if not (pinned := next(filter(None, commits), None)):
        loaded = load_model(model, **options)
        return loaded, _origin(loaded, model, options)
    try:
        loaded = load_model(pinned, **options)
    except PylatentError as error:
        advice = "That is the store's commit. For another, end the model's name in @REVISION."
        raise PylatentError(*error.args, advice) from error
    return loaded, _origin(loaded, model, options) | {"name": os.fspath(model)}


def stored_origins(folder: Location) -> Iterator[Origin]:
    """Yield what loaded the model of a store's unfinished job, and then of its newest version."""
    base = read_base(folder, newest_number(folder))
    yield from (manifest["model"] for manifest in (base.pending, base.manifest) if manifest)


def _origin(model: Model, name: Name | None, options: dict[str, Any]) -> Origin:
    options = {key: _absolute(value) for key, value in options.items()}
    origin: Origin = {"name": absolute_name(model, name), "options": options}
    if isinstance(model, HubModel):
        options |= {"weights": str(model.checkpoint)} if model.checkpoint else {}
        origin |= {"commit": model.commit} if model.commit else {}
    return origin


def _absolute(value: Any) -> Any:
    """Make a path absolute, and leave anything else as it is."""
    if not isinstance(value, str | os.PathLike):
        return value
    path = Path(value).expanduser()
    return str(path.resolve()) if os.path.exists(path) else os.fspath(value)  # noqa: PTH110
