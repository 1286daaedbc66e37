"""torch's thread count, where it needs steering."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import _cpu

# torch.set_num_threads sets the caller's count and also the one that new threads start with.
_default_count = threading.Lock()


def use_one_core() -> None:
    """For the calling thread alone."""
    with _default_count:
        default = torch.get_num_threads()  # a thread's first call adopts the default
        torch.set_num_threads(1)
        restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
        restorer.start()
        restorer.join()


@contextmanager
def serial_if_forked() -> Iterator[None]:
    """In a forked worker, torch would wait forever for the threads of its parent's pool."""
    threads = torch.get_num_threads() if _cpu.forked() else 1
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
