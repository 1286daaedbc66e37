import os
import uuid
from pathlib import Path

import pytest
import torch
from helpers import EXAMPLES

import pylatent

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Or `datasets` reports each load to its makers, even of local files.
os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
# A test that names an s3:// URL without the `bucket` fixture reaches nothing, with no real keys.
os.environ |= {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PYLATENT_TEST_DATA")
    if not folder:
        pytest.skip("PYLATENT_TEST_DATA does not name the folder of real checkpoints and data")
    return Path(folder)


@pytest.fixture(scope="session")
def vae():
    return pylatent.load_model(EXAMPLES / "vae")


@pytest.fixture(scope="session")
def s3_endpoint():
    from object_storage import moto_server

    with moto_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The URL of an empty bucket, which this process and its children can reach."""
    import s3fs
    from object_storage import new_bucket, s3_environment

    for name, value in s3_environment(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()  # a client keeps the endpoint that it started with
    return new_bucket(f"test-{uuid.uuid4().hex}")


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
