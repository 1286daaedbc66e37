"""Speed, as ratios to peers within one run. `python -m benchmarks --help` lists the options."""

import os
import sys

# Both runtimes report to their makers as they load, so this comes before any import of them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Without this package OpenVINO uses a stub, whatever the user's consent file says.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
