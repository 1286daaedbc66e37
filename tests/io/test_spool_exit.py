"""The temporary copies of remote files, when a signal ends the command."""

import os
import subprocess
import sys

_PROGRAM = """
import signal
from pylatent.cli.startup import quiet_interrupts
from pylatent.io.spool import SPOOL

with quiet_interrupts():
    print(SPOOL.fetch("copy", 1, lambda file: file.write_bytes(b"x")), flush=True)
    signal.raise_signal(signal.SIGTERM)
"""


def test_a_signal_leaves_no_download_behind(tmp_path):
    command = [sys.executable, "-c", _PROGRAM]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.startswith(str(tmp_path))) == (143, True)
    assert not list(tmp_path.iterdir())
