"""Trying a GPU. torch calls one available even if it has no code for it, or the card is full."""

import torch

from ..errors import PylatentError, cause


def card_problem(name: str) -> str | None:
    """Return why torch cannot compute on that GPU, or None. This process gets a context on it."""
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError) as error:  # the second is from a CPU build
        return f"torch {torch.__version__} cannot compute on it ({cause(error)})"
    return None


def open_gpu(name: str, option: str = "devices") -> torch.device:
    """Return a GPU that works, or raise an error that names `option`."""
    if problem := card_problem(name):
        raise PylatentError(
            f"{name}: {problem}. Install a torch that supports this card, free the card if it is "
            f"in use, or run with `{option}='cpu'`."
        )
    return torch.device(name)
