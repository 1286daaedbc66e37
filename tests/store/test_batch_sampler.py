"""`batch_sampler`: what an epoch holds, on each rank and after resuming."""

import itertools
import json
import multiprocessing
import pickle
from collections import Counter

import numpy as np
import pytest
from latent_stores import BUCKETS, Pooler, write_photos
from made_stores import make_store
from torch.utils.data import DataLoader

from pylatent import PylatentError, extract, open_store
from pylatent.store import sampler as module

ROWS = list(range(23))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampler")
    return extract(write_photos(folder / "in"), Pooler(), folder / "out", **BUCKETS)


def shares(store, size, ranks, **options):
    samplers = [
        store.batch_sampler(size, rank=n, world_size=ranks, **options) for n in range(ranks)
    ]
    lengths, batches = list(map(len, samplers)), list(map(list, samplers))
    assert set(lengths) == set(map(len, batches)) == {lengths[0]}
    for batch in itertools.chain(*batches):
        assert len({store["mu"][row].shape for row in batch}) == 1
        assert len(batch) <= size
    return batches


def rows_in(batches):
    return [row for share in batches for batch in share for row in batch]


def loader_of(sampler, **options):
    return DataLoader(ROWS, batch_sampler=sampler, collate_fn=list, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_take_equally_many_steps_and_each_row_once(store, shuffle, monkeypatch):
    monkeypatch.setattr(module, "_SHAPES_AT_ONCE", 7)
    counts = Counter(row.shape for row in store["mu"][:]).values()
    assert len(counts) > 2
    for size, ranks in itertools.product([1, 2, 4, 100], [1, 2, 3, 7, 30]):
        batches = shares(store, size, ranks, shuffle=shuffle)
        steps = -(-sum(-(-count // size) for count in counts) // ranks)
        assert len(batches[0]) == steps
        assert sorted(set(rows_in(batches))) == ROWS
        assert len(rows_in(batches)) == max(23, steps * ranks)  # repeats only if it must


def test_drop_last_keeps_full_steps_and_names_rows_that_it_never_draws(store, caplog):
    counts = Counter(row.shape for row in store["mu"][:]).values()
    for size, ranks in (2, 1), (2, 4), (4, 2):
        rows = rows_in(shares(store, size, ranks, shuffle=True, drop_last=True))
        steps = sum(count // size for count in counts) // ranks
        assert len(set(rows)) == len(rows) == steps * size * ranks
    sampler = store.batch_sampler(4, True, drop_last=True)
    assert sorted(set(rows_in(list(sampler) for _ in range(20)))) == ROWS
    assert not caplog.text
    store.batch_sampler(6, drop_last=True)
    assert "no epoch has the 5 rows" in caplog.text


def test_a_store_of_one_shape_is_taken_in_order_by_the_launchers_rank(tmp_path, monkeypatch):
    make_store(tmp_path, [4, 6], lambda number: number)
    sampler = open_store(tmp_path).batch_sampler(4)
    assert list(sampler) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert list(sampler) == [[4, 5], [8, 9]]


def test_the_order_depends_on_the_seed_and_the_epoch_alone(store):
    sampler = store.batch_sampler(3, True)
    epochs = [list(sampler) for _ in range(3)]
    assert len({frozenset(map(frozenset, epoch)) for epoch in epochs}) == 3
    other = store.batch_sampler(3, True)
    other.set_epoch(2)
    assert list(other) == epochs[2]
    assert list(pickle.loads(pickle.dumps(other))) == list(sampler)
    assert list(store.batch_sampler(3, True, seed=-1)) not in epochs


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_a_state_from_any_step_resumes_with_the_next_batch(store, options):
    sampler, plain = (store.batch_sampler(2, True, seed=3) for _ in range(2))
    expected, steps = [batch for _ in range(3) for batch in plain], len(plain)
    loader = loader_of(sampler, **options)
    seen = [(batch, json.dumps(sampler.state_dict())) for _ in range(2) for batch in loader]
    assert [batch for batch, _ in seen] == expected[: 2 * steps]
    for done, (_, state) in enumerate(seen, 1):
        (resumed := store.batch_sampler(2, True)).load_state_dict(json.loads(state))
        assert [x for _ in range(resumed.epoch, 3) for x in resumed] == expected[done:]
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch(epoch := (done - 1) // steps)
        assert resumed.state_dict() == json.loads(state)
        assert list(resumed) == expected[done : (epoch + 1) * steps]


def test_a_run_that_breaks_off_twice_loses_no_batch_and_keeps_no_worker(store):
    state, seen = store.batch_sampler(2, True).state_dict(), []
    others = set(multiprocessing.active_children())
    for steps in 2, 3, 100:
        (sampler := store.batch_sampler(2, True)).load_state_dict(state)
        seen += itertools.islice(loader_of(sampler, num_workers=2), steps)
        state = sampler.state_dict()
        assert set(multiprocessing.active_children()) <= others
    assert seen == list(store.batch_sampler(2, True))


def test_mistakes_are_refused(store):
    next(iter(sampler := store.batch_sampler(2, True)))
    (other := store.batch_sampler(2, True, rank=0, world_size=2)).load_state_dict(
        sampler.state_dict()
    )
    with pytest.raises(PylatentError, match=r"world_size 1, not 2.*set_epoch\(1\)"):
        list(other)
    other.set_epoch(1)
    assert len(list(other)) == len(other)
    for size in 0, 2.0:
        with pytest.raises(ValueError, match="batch_size must be"):
            store.batch_sampler(size)
    with pytest.raises(ValueError, match="no rank 2 in a world of 2"):
        store.batch_sampler(2, rank=2, world_size=2)
    with pytest.raises(TypeError, match="both rank and world_size"):
        store.batch_sampler(2, rank=0)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 0), (3, 1)])
def test_a_loader_that_accelerate_prepares_is_split_once_and_resumes(store, ranks, workers):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader

    def prepared(rank):
        sampler = store.batch_sampler(2, True, rank=rank, world_size=ranks)
        loader = loader_of(sampler, num_workers=workers)
        return sampler, prepare(loader, num_processes=ranks, process_index=rank)

    rank = ranks - 1
    plain = store.batch_sampler(2, True, rank=rank, world_size=ranks)
    expected, (sampler, loader) = [x for _ in range(3) for x in plain], prepared(rank)
    assert len(loader) == len(plain)
    seen = [(batch, sampler.state_dict()) for _ in range(2) for batch in loader]
    assert [batch for batch, _ in seen] == expected[: len(seen)]
    places = [state["epoch"] * len(plain) + state["step"] for _, state in seen]
    assert places == np.arange(1, len(seen) + 1).tolist()
    sampler, loader = prepared(rank)
    sampler.load_state_dict(seen[-3][1])
    assert [*loader, *loader] == expected[len(seen) - 2 :]
    loader.set_epoch(1)
    assert list(loader) == expected[len(plain) : 2 * len(plain)]
