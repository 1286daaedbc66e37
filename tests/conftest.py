import os
from pathlib import Path

import pytest
import torch
from helpers import EXAMPLES

import pylatent

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PYLATENT_TEST_DATA")
    if not folder:
        pytest.skip("PYLATENT_TEST_DATA does not name the folder of real checkpoints and data")
    return Path(folder)


@pytest.fixture(scope="session")
def vae():
    return pylatent.load_model(EXAMPLES / "vae")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """`make gpu-check` must not pass by skipping."""
    report = yield
    if report.skipped and os.environ.get("PYLATENT_TEST_REQUIRE_GPU"):
        report.outcome, report.longrepr = "failed", f"not run: {report.longrepr[2]}"
    return report
