"""An S3 service of our own on the loopback interface: SeaweedFS, or else moto's server."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import fsspec
import typer

BUCKET = "s3://endurance"
Weed = Annotated[
    Path | None,
    typer.Option(
        exists=True, dir_okay=False, help="SeaweedFS's program. Without it, moto serves S3."
    ),
]

_START_SECONDS = 120.0
_WEED_OPTIONS = (
    "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.port.iceberg=0 "
    "-volume.max=100 -master.volumeSizeLimitMB=64"
)
_WEED_PORTS = [f"{x}.port{y}" for x in ("s3", "master", "volume", "filer") for y in ("", ".grpc")]


class Server(NamedTuple):
    """A process that serves S3."""

    name: str
    port: int
    pid: int


def use_endpoint(port: int) -> None:
    """Point this process's S3 clients at a local port, with dummy keys and nowhere else to look."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="dummy-key-id",
        AWS_SECRET_ACCESS_KEY="dummy-secret-key",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    fsspec.config.conf.clear()
    fsspec.get_filesystem_class("s3").clear_instance_cache()  # a client keeps its first endpoint


def file_system(location: str) -> Any:
    """Return a driver for a path or a URL, for use without pylatent."""
    if "://" in location:
        return fsspec.filesystem("s3", use_listings_cache=False)
    return fsspec.filesystem("file", auto_mkdir=True)


@contextmanager
def s3_server(weed: Path | None) -> Iterator[Server]:
    """Start a server that has an empty `BUCKET`, and point this process at it."""
    ports = _free_ports(len(_WEED_PORTS))
    use_endpoint(ports[0])
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(ports[0])]
        if weed:
            command = [str(weed.absolute()), "server", f"-dir={folder}", *_WEED_OPTIONS.split()]
            command += [f"-{name}={port}" for name, port in zip(_WEED_PORTS, ports, strict=True)]
        with subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process:
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not _is_listening(ports[0]):
                    if process.poll() is not None or time.monotonic() > deadline:
                        output = Path(log.name).read_text()[-2000:]
                        raise SystemExit(f"the S3 server did not start:\n{output}")
                    time.sleep(0.05)
                file_system(BUCKET).mkdir(BUCKET)
                yield Server("SeaweedFS" if weed else "moto", ports[0], process.pid)
            finally:
                process.kill()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
