"""The proof that each row is stored once, on shards that no extraction would write."""

import numpy as np
import pytest

from pylatent.common.paths import PathTable
from pylatent.store.index import NotExactlyOnce, build_index
from pylatent.store.shard import Destination, Part, Piece, as_columns, write_shard


def piece(path, start=0, stop=1, rows=1, content=0):
    return Piece(path, "", 0, start, stop, rows, 0, 0, content, 0, 1, "")


def index_of(folder, shards, paths, failures=()):
    """Return the index, and the shards' pieces in its order of shards."""
    (folder / "shards").mkdir()
    parts = (Part(as_columns(pieces), {}, {}, [], {}) for pieces in shards)
    names = [
        write_shard(Destination(folder, {"n": str(n)}), [part])[0] for n, part in enumerate(parts)
    ]
    index = build_index(folder, names, PathTable(paths), failures)
    return index, [shards[names.index(name)] for name in sorted(names)]


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([], "no row of a is stored"),
        ([[piece("a")]], "no row of b is stored"),
        ([[piece("a"), piece("b")], [piece("b")]], "row 0 of b is stored twice"),
        ([[piece("a", 0, 0, 0)] * 2 + [piece("b")]], "row 0 of a is stored twice"),
        ([[piece("a", 0, 3, 5), piece("b")], [piece("a", 2, 5, 5)]], "row 2 of a is stored twice"),
        ([[piece("a", 1, 5, 5), piece("b")]], "row 0 of a is not stored"),
        ([[piece("a", 0, 4, 5), piece("b")]], "row 4 of a is not stored"),
        ([[piece("a", 0, 1, 2), piece("a", 1, 2, 2, 9), piece("b")]], "two versions"),
        ([[piece("a"), piece("d")], [piece("b"), piece("c")]], "c is stored, but is not an input"),
    ],
)
def test_each_breach_is_named(tmp_path, shards, message):
    with pytest.raises(NotExactlyOnce, match=message):
        index_of(tmp_path, shards, "ab")


def test_a_path_that_is_listed_twice_is_not_two_inputs(tmp_path):
    with pytest.raises(NotExactlyOnce, match="a is an input twice"):
        index_of(tmp_path, [[piece("a"), piece("a"), piece("b")]], "aab")


def test_the_index_leads_to_each_piece_in_source_order(tmp_path):
    wanted = [piece(f"{n}.jpg") for n in range(300)]
    wanted += [piece("empty", 0, 0, 0), piece("x", 0, 100, 40_000), piece("x", 101, 40_000, 40_000)]
    shuffled = [wanted[n] for n in np.random.default_rng(0).permutation(len(wanted))]
    paths = list(dict.fromkeys(piece.path for piece in wanted))
    shards = [shuffled[:200], shuffled[200:]]
    index, shards = index_of(tmp_path, shards, ["failed", *paths], {"failed", "x:100"})
    index = {name: values.tolist() for name, values in index.items()}
    places = list(zip(index["piece_shard"], index["piece_number_in_shard"], strict=True))
    assert [shards[shard][number] for shard, number in places] == wanted
    assert index["piece_row_in_shard"] == [sum(p.rows for p in shards[s][:n]) for s, n in places]
    assert index["piece_starts"] == [*range(301), 300, 400, 40_299]
    assert index["piece_row_in_input"] == [piece.start for piece in wanted]
    assert index["piece_input"] == [paths.index(piece.path) for piece in wanted]
    assert index["input_pieces"] == [*range(302), 303]
    assert index["input_starts"] == [*range(301), 300, 40_299]
    assert bytes(index["input_path_bytes"]).decode() == "".join(paths)
