"""The race, on cards whose speeds are formulas."""

import pytest

from pylatent.extraction.encoders import tuning
from pylatent.extraction.encoders.tuning import Candidate, Choices, Trial, race

ALL = Choices(256, 4096, channels_last=True, search=True, compiled=False, graph=True)


def run_race(seconds, choices=ALL, fits=10**6):
    tried = []

    def run(candidate):
        tried.append(candidate)
        if candidate.batch_size > fits:
            return Trial(candidate, failure="out of memory", out_of_memory=True)
        time = seconds(candidate)
        return Trial(candidate, time) if time else Trial(candidate, failure="wrong")

    return race("plain", choices, run), tried


def fills_at(size):
    return lambda candidate: 1e-5 * max(candidate.batch_size, size)


@pytest.mark.parametrize(("full", "expected"), [(16, 16), (256, 256), (1024, 1024), (10**4, 4096)])
def test_the_smallest_batch_that_fills_the_card_wins(full, expected):
    ranked, tried = run_race(fills_at(full))
    assert ranked[0] == Candidate("plain", True, expected, graph=True)
    assert max(x.batch_size for x in tried) == min(max(2 * expected, 256), 4096)


def test_each_change_is_kept_only_if_it_is_faster():
    def seconds(candidate):
        factors = 1 + candidate.channels_last, 2 - candidate.search, 1 + candidate.graph
        return fills_at(256)(candidate) * factors[0] * factors[1] * factors[2]

    assert run_race(seconds)[0][0] == Candidate("plain", False, 256, search=True)


@pytest.mark.parametrize(("fits", "expected"), [(600, 512), (200, 128), (5, 4), (0, None)])
def test_the_batch_shrinks_to_what_fits(fits, expected):
    ranked, _ = run_race(fills_at(4096), fits=fits)
    assert (ranked[0].batch_size if ranked else None) == expected


def test_a_users_batch_size_is_kept():
    _, tried = run_race(fills_at(4096), ALL._replace(batch_size=48, largest_batch=None))
    assert {x.batch_size for x in tried} == {48}


def test_a_slow_model_is_raced_within_seconds():
    def seconds(candidate):
        return 0.05 + 0.02 * candidate.batch_size

    _, tried = run_race(seconds)
    assert sum(map(seconds, tried)) < 3


def test_batches_stop_growing_past_the_default_when_time_is_up(monkeypatch):
    monkeypatch.setattr(tuning, "_GROWTH_SECONDS", -1)
    assert run_race(fills_at(4096))[0][0].batch_size == 256


def test_a_layout_that_fails_is_never_tried_again():
    def seconds(candidate):
        return 0 if candidate.channels_last else fills_at(256)(candidate) * (1 + candidate.compiled)

    ranked, tried = run_race(seconds, ALL._replace(compiled=True))
    assert ranked[0] == Candidate("plain", False, 256, compiled=True, graph=True)
    assert sum(x.channels_last for x in tried) == 1


def test_a_slow_batch_grows_while_that_gains():
    ranked, tried = run_race(lambda x: 0.2 + 0.1 * x.batch_size, ALL._replace(batch_size=2))
    assert ranked[0].batch_size == max(x.batch_size for x in tried) == 4
