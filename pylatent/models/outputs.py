"""Which of a model's outputs it gives, and whether they are scaled to unit length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..errors import PylatentError

Fields = str | Sequence[str]  # as text, "features,patches"


class Outputs(NamedTuple):
    """The options `fields` and `normalize`. None stands for a model's usual fields."""

    fields: tuple[str, ...] | None = None
    normalize: bool = False

    def apply(self, latents: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return what is kept of the latents that `forward` gave."""
        if self.fields:
            latents = {name: latents[name] for name in self.fields}
        return {name: unit_length(x) for name, x in latents.items()} if self.normalize else latents

    def recipe(self) -> dict[str, Any]:
        """Return only the options that are set, so that other stores keep their recipe."""
        options = {"kept_fields": list(self.fields or ()), "normalize": self.normalize}
        return {name: value for name, value in options.items() if value}


def chosen_fields(fields: Fields, available: Sequence[str]) -> tuple[str, ...]:
    """Check the option `fields`, and return its names in the model's order."""
    texts = [fields] if isinstance(fields, str) else fields
    names = {part.strip() for text in texts for part in str(text).split(",")} - {""}
    if (unknown := names - set(available)) or not names:
        problem = f"this model has no field {min(unknown)}" if names else "is empty"
        raise PylatentError(f"`fields`: {problem}. Choose from: {', '.join(available)}.")
    return tuple(name for name in available if name in names)


def unit_length(x: torch.Tensor) -> torch.Tensor:
    """Scale each token of (N, tokens, width) to length 1, or each whole row of another shape."""
    if has_torch_function_unary(x):  # a traced graph gets one node, since it knows no shapes
        traced: torch.Tensor = handle_torch_function(unit_length, (x,), x)
        return traced
    vectors = (x if x.ndim == 3 else x.reshape(x.shape[0], -1)).float()
    return torch.nn.functional.normalize(vectors, dim=-1).reshape(x.shape)
