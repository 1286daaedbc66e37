"""The documented way to ask whether the native encoder runs a model on this CPU."""

from .inference.native import INSTRUCTION_SETS, NativeEncoder, native_encoder

__all__ = ["INSTRUCTION_SETS", "NativeEncoder", "native_encoder"]
