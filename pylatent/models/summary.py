"""A model in a few lines, for `pylatent info`."""

import numpy as np

from .base import Model


def describe(model: Model) -> list[str]:
    """Return one line for each fact about the model."""
    spec, recipe = model.input, model.recipe()
    latents = model.encode(np.zeros(spec.shape, np.uint8))
    cropping = f", keeping {spec.crop_fraction:g} of each side" * (spec.crop_fraction != 1)
    facts = {
        "architecture": recipe.pop("architecture"),
        "file": model.file,
        "parameters": f"{sum(weight.numel() for weight in model.parameters()):,}",
        "input": f"{spec.height}x{spec.width}x{spec.channels} {spec.channel_order}",
        "scaling": f"(pixel / 255 - {spec.mean}) / {spec.std}",
        "other sizes": f"{spec.fit}, {spec.resize}{cropping}",
        "latents": ", ".join(f"{name} {tuple(values.shape)}" for name, values in latents.items()),
        **{name.replace("_", " "): value for name, value in recipe.items()},
    }
    return [f"{name.capitalize()}: {value}" for name, value in facts.items() if value is not None]
