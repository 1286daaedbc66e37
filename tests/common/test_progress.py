import re
import sys
import threading

import pytest

from pylatent.common import progress
from pylatent.common.progress import progress_bar, reporting_progress, status


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


def work(quiet=False):
    with status("Listing [b]\n", quiet), progress_bar("Encoding", 4000, "images", quiet) as advance:
        advance(1000)


def test_without_a_terminal_python_callers_get_nothing(capsys):
    work()
    assert capsys.readouterr() == ("", "")


def test_a_command_without_a_terminal_prints_steps_and_occasional_counts(capsys, monkeypatch):
    start = "Listing [b]\\n\nEncoding: 0/4,000 images\n"
    with reporting_progress(quiet=False):
        work()
        assert capsys.readouterr() == ("", start)
        monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
        work()
    counts = r"Encoding: 1,000/4,000 images, [\d,.]+ images/s, 0:00:\d\d left\n"
    assert re.fullmatch(re.escape(start) + counts, capsys.readouterr().err)


def test_the_rate_and_time_left_follow_the_clock():
    step = progress._Step("a.tar", 900_000_000, "bytes")
    step.started, step.done = step.started - 1000, 300_000_000
    assert re.fullmatch(r"a.tar: 300.0/900.0 MB, 0.30 MB/s, 0:33:2\d left", str(step))


def test_quiet_shows_nothing_on_a_terminal(terminal, capsys):
    work(quiet=True)
    with reporting_progress(quiet=True):
        work()
    assert capsys.readouterr() == ("", "")


def test_steps_of_two_threads_share_a_display_and_end_in_any_order(terminal, capsys):
    started, may_end, stderr = threading.Event(), threading.Event(), sys.stderr

    def other():
        with status("Checking"):
            started.set()
            may_end.wait(60)

    thread = threading.Thread(target=other)
    with status("Loading"):
        thread.start()
        assert started.wait(60)
    work()
    print("piped")
    may_end.set()
    thread.join()
    out, err = capsys.readouterr()
    assert out == "piped\n"
    assert re.search(r"Loading\n.*Checking", err)
    assert re.search(r"Checking\n.*Listing \[b\]\\n\n.*Encoding", err)
    assert (sys.stderr, progress._display, progress._steps) == (stderr, None, [])
