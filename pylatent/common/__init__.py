"""Helpers that every layer uses. Only `threads`, `tensors` and `ranks` import torch."""
