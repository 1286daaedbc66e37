"""The encode stage, on a CPU or a GPU. An encoder passes its self-check before any write."""

from ..job import Job
from .base import Checked, DeviceFailed, DeviceSpec, Encoder
from .cpu import CpuEncoder
from .gpu import GpuEncoder

__all__ = ["Checked", "DeviceFailed", "DeviceSpec", "Encoder", "new_encoder"]


def new_encoder(job: Job, device: DeviceSpec, max_batch: int) -> Encoder:
    """Return the encoder for a device. Entering it sets it up and checks it."""
    return (CpuEncoder if device.name == "cpu" else GpuEncoder)(job, device, max_batch)
