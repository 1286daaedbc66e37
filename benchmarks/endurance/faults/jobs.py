"""Extractions in forked processes, which start in milliseconds and die for real."""

import errno
import fcntl
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import fsspec
import torch

import pylatent
from pylatent.extraction import distributed, plan
from pylatent.extraction.distributed import processes
from pylatent.io import urls
from pylatent.store.writing import revising

from ..server import use_endpoint
from .injection import Sabotage, inject
from .source import model_of

_STRUCK = b"\0"


class Command(NamedTuple):
    """The arguments of an extraction."""

    source: str
    out: str
    recipe: int
    shard_rows: int = 3
    prune: bool = False
    overwrite: bool = False
    share: str = "0/1"
    devices: str = "cpu"

    def run(self) -> None:
        """Run it in this process."""
        plan.UNIT_ROWS = self.shard_rows
        pylatent.extract(
            self.source,
            model_of(self.recipe),
            self.out,
            prune=self.prune,
            overwrite=self.overwrite,
            share=self.share,
            devices=self.devices,
            quiet=True,
        )


class Job(NamedTuple):
    """A command, and what happens to it."""

    command: Command
    sabotage: Sabotage = Sabotage()
    loses_workers: bool = False  # then the sabotage is theirs
    gives_up: bool = False  # at the first request that fails


def prepare(has_s3: bool) -> None:
    """Set this process and its forks up for small jobs, on a file system that has no locks."""

    def no_locks(*arguments: Any) -> None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    fcntl.flock = no_locks
    revising._MOST_SMALL = 2
    torch.set_num_threads(1)
    logging.getLogger("pylatent").setLevel(logging.ERROR)
    if has_s3:
        from botocore.loaders import JSONFileLoader  # type: ignore[import-untyped]

        # Each fork makes a client of its own, which would parse the service's description again.
        load = cache(JSONFileLoader().load_file)
        JSONFileLoader.load_file = staticmethod(load)


class Process:
    """A job that is under way, in a process group of its own."""

    def __init__(self, job: Job, proxy_port: int | None) -> None:
        self.job, self.has_struck, self.error = job, False, ""
        self.status: int | None = None
        self._news, news = os.pipe()
        self._pid = _fork(lambda: _run(job, proxy_port, news))
        os.setpgid(self._pid, self._pid)
        os.close(news)

    def has_ended(self) -> bool:
        """Tell whether it has ended. Its status, error and `has_struck` are then set."""
        if self.status is None and os.waitid(
            os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            self.end()
        return self.status is not None

    def end(self) -> None:
        """Kill whatever is left of it."""
        if self.status is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
            self.status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            with os.fdopen(self._news, "rb") as news:
                text = news.read()
            self.has_struck, self.error = _STRUCK in text, text.replace(_STRUCK, b"").decode()


def _fork(function: Callable[[], object]) -> int:
    def child() -> NoReturn:
        try:
            function()
        except SystemExit as request:
            os._exit(int(request.code or 0))
        except BaseException:
            traceback.print_exc()
            os._exit(2)
        os._exit(0)

    return os.fork() or child()


def _run(job: Job, proxy_port: int | None, news: int) -> None:
    """Exit with 1 for one of pylatent's own errors, and with 2 for a crash."""
    os.setpgid(0, 0)
    if proxy_port:
        use_endpoint(proxy_port)
        tempfile.tempdir = tempfile.mkdtemp()  # or it would take other processes' downloads
        # The driver's own retries would hide every fault from pylatent.
        os.environ["AWS_MAX_ATTEMPTS"], fsspec.get_filesystem_class("s3").retries = "1", 1
    if job.gives_up:
        urls.RETRY_SECONDS = 0

    def sabotage() -> None:
        inject(job.sabotage, job.command.out, lambda: os.write(news, _STRUCK))

    if job.loses_workers:
        _use_forked_workers(sabotage)
    else:
        sabotage()
    try:
        job.command.run()
    except pylatent.PylatentError as error:
        os.write(news, str(error).encode()[:4000])
        sys.exit(1)
    except Exception:
        os.write(news, traceback.format_exc().encode()[-4000:])
        sys.exit(2)


def _use_forked_workers(sabotage: Callable[[], None]) -> None:
    """Make the first two workers doomed. All are forked now, while there is one thread."""
    workers = iter([_Worker(sabotage if number < 2 else None) for number in range(4)])
    slots = processes.local_slots

    def forked_slots(*arguments: Any) -> list[Any]:
        return [slot._replace(connect=lambda: next(workers)) for slot in slots(*arguments)]

    distributed.local_slots = forked_slots  # type: ignore[attr-defined, assignment]


class _Worker:
    def __init__(self, sabotage: Callable[[], None] | None) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._pid = _fork(lambda: self._serve(theirs, sabotage))
        theirs.close()

    def _serve(self, connection: Connection, sabotage: Callable[[], None] | None) -> None:
        self._connection.close()
        if sabotage:
            sabotage()
        sys.argv[1:] = [str(connection.fileno())]
        processes.main()

    def send(self, data: bytes) -> None:
        self._connection.send_bytes(data)

    def receive(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError) as error:
            raise ConnectionError("killed") from error

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
