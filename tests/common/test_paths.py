import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from pylatent.common import paths
from pylatent.common.paths import PathTable
from pylatent.common.rows import narrowed


@pytest.mark.parametrize("hashing", [hash, len], ids=["distinct hashes", "shared hashes"])
@pytest.mark.parametrize("count", [0, 1, 200])
def test_paths_have_the_numbers_that_a_dict_gives(monkeypatch, hashing, count):
    monkeypatch.setattr(paths, "hash", hashing, raising=False)
    every = [f"{n % 7}/{n}.jpg" for n in range(300)]
    table, known = PathTable(every[:count]), {path: n for n, path in enumerate(every[:count])}
    shuffled = np.random.default_rng(0).permutation(every).tolist()
    for wanted in [], every[:1], every[5:50], every[190:210], every[250:], shuffled:
        expected = [known.get(path, -1) for path in wanted]
        assert table.numbers(wanted).tolist() == list(map(table.number, wanted)) == expected


def test_a_table_works_in_a_process_that_hashes_otherwise():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).numbers(['c', 'x', 'a']))"
    sent, variables = pickle.dumps(PathTable("abc")), os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], input=sent, env=variables)
    assert printed.strip() == b"[ 2 -1  0]"


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_narrowing_keeps_the_values_at_each_limit(bits):
    limit = 2 ** (bits - 1)
    for values in [-limit, 0], [0, limit - 1]:
        assert narrowed(np.array(values)).dtype == f"int{bits}"
    for values in [[-limit, limit - 1]] + [[limit], [-limit - 1]] * (bits < 64):
        assert narrowed(np.array(values)).tolist() == values
