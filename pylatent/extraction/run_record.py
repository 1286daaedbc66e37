"""What the manifest says about one run, and what the run has to tell its user."""

import dataclasses
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from ..common.messages import counted
from ..models import Model
from .encoders import Checked, DeviceSpec
from .job import Failure, UnitResult
from .options.settings import Settings
from .record import as_json

_installed_version = cache(version)

# A GPU that computes for less of the time than this is waiting. A short run is mostly its two ends.
_BUSY, _SHORT_SECONDS = 0.8, 3.0
_LIMITS = {
    "read": "Reading was the limit. Use faster storage, or split a large compressed file, since "
    "each is inflated on one thread.",
    "decode": "Reading and decoding images was the limit, with {threads} for each GPU. Give the "
    "job more cores (OMP_NUM_THREADS, Slurm's cpus-per-task), or use faster storage.",
    "write": "Writing was the limit. Put `out` on faster storage, or use `store_dtype='float16'`.",
}


class RunRecord:
    """What one process did, for the manifest's `runs`."""

    def __init__(self, settings: Settings, model: Model) -> None:
        self._start = time.perf_counter()
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._settings, self._force_upcast = settings, model.force_upcast
        self._overflows, self._gpu_seconds, self._last_unit = 0, 0.0, 0.0
        self._threads = settings.threads  # for each device
        self.checks: dict[str, Checked] = {}  # by worker's slot
        self.failures: list[Failure] = []
        self.frames = 0
        self.inputs_dropped = 0
        self.seconds = dict.fromkeys(("prepare", "read", "decode", "encode", "write"), 0.0)

    @property
    def elapsed(self) -> float:
        """The seconds since the run started."""
        return time.perf_counter() - self._start

    def add_check(self, device: DeviceSpec, checked: Checked) -> None:
        """Note a device's encoder. The first one ends the set-up."""
        if not self.checks:
            self.seconds["prepare"] = self.elapsed
        self.checks[device.name], self._threads = checked, device.threads

    def add(self, result: UnitResult, seconds: dict[str, float]) -> None:
        """Count a unit that is done."""
        self.failures += result.failures
        self.frames += result.rows
        self._overflows += result.overflows
        self._gpu_seconds += seconds.get("gpu", 0.0)
        self._last_unit = self.elapsed
        for stage in self.seconds:
            self.seconds[stage] += seconds.get(stage, 0.0)

    def to_json(self) -> dict[str, Any]:
        """Return the entry for the manifest."""
        settings, checks = self._settings, self.checks.values()
        record = {
            "started": self._started,
            "versions": {
                "pylatent": _installed_version("pylatent"),
                "torch": str(torch.__version__),
            },
            "settings": as_json(dataclasses.asdict(settings)) | {"share": str(settings.share)},
            "frames_encoded": self.frames,
            "inputs_dropped": self.inputs_dropped,
            "seconds": round(self.elapsed, 4),
            "stage_seconds": {stage: round(spent, 4) for stage, spent in self.seconds.items()},
        }
        if checks:
            record["encoder"] = "; ".join(dict.fromkeys(check.encoder for check in checks))
            reasons = (reason for check in checks for reason in check.fallbacks)
            record["encoder_fallbacks"] = list(dict.fromkeys(reasons))
            record["batch_size_used"] = int(min(check.batch_size for check in checks))
            record["error_from_float32"] = max(check.error for check in checks)
        if self._gpus:
            record["tuning"] = [trial for check in checks for trial in check.tuning]
            record["gpu_busy"] = round(self._gpu_busy, 3)
            record["gpus_have_bf16"] = self._have_bf16
            record["rows_redone_in_float32"] = self._overflows
            record["notes"] = list(self.notes())
        return record

    def notes(self) -> Iterator[str]:
        """Yield what slowed the run's GPUs or changed their precision, and what to do about it."""
        settings, gpus = self._settings, self._gpus
        if not gpus:
            return
        advice = " `precision='bf16'` does not overflow." * self._have_bf16
        if settings.precision == "fp16" and self._force_upcast:
            yield f"The model ran in float32, since its config sets force_upcast.{advice}"
        if self._overflows:
            yield (
                f"{counted(self._overflows, 'row')} overflowed in fp16, and had to be encoded "
                f"again in float32.{advice}"
            )
        if not settings.ray and (idle := sorted(set(settings.devices) - self.checks.keys())):
            yield (
                f"Nothing was encoded on {', '.join(idle)}. The work had too few units, ended "
                "before they were ready, or they failed with a warning."
            )
        stage = max(_LIMITS, key=self.seconds.__getitem__)
        is_waiting = self._gpu_busy < _BUSY and self._encoding_seconds >= _SHORT_SECONDS
        if is_waiting and self.seconds[stage] > self._gpu_seconds:
            threads = counted(self._threads, "core")
            limit = _LIMITS[stage].format(threads=threads)
            yield f"The GPU computed for only {self._gpu_busy:.0%} of the time. {limit}"

    @property
    def _gpus(self) -> list[str]:
        return [name for name, check in self.checks.items() if check.tuning]

    @property
    def _have_bf16(self) -> bool:
        return all(self.checks[name].has_bf16 for name in self._gpus)

    @property
    def _encoding_seconds(self) -> float:
        return max(self._last_unit - self.seconds["prepare"], 1e-6)

    @property
    def _gpu_busy(self) -> float:
        return min(self._gpu_seconds / len(self._gpus) / self._encoding_seconds, 1.0)
