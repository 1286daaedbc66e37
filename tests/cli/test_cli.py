import os
import re
import shutil
import sys

import numpy as np
import pytest
from helpers import EXAMPLES, ROOT, assert_store_holds, find_tool, output_of, run, run_python

from pylatent import open_store
from pylatent.cli import main

ROLLOUTS, VAE = EXAMPLES / "rollouts", EXAMPLES / "vae"


def test_extract_shows_progress_and_a_summary_and_export_follows(tmp_path):
    result = run(
        *(find_tool("pylatent"), "extract", ROLLOUTS, "--model", VAE, "--out", "[b]é"),
        cwd=tmp_path,
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"},
    )
    assert result.returncode == 0, result.stderr
    assert "256/256" in result.stderr
    assert re.fullmatch(
        r"\[b\]é holds 256 frames of 2 episodes: mu \(256, 32\), logvar \(256, 32\)\n"
        r"Action order: frame-first \(2 in the zhoubin layout\)\n"
        r"Encoded 256 frames in .* s: .* frames/s\n"
        r"On \S+ in fp32, within .* of the plain float32 model\n"
        r"Time by stage .*read .* s, encode .* s, write .* s\n",
        result.stdout,
    )
    store = open_store(tmp_path / "[b]é")
    assert_store_holds(store, {f.name: dict(np.load(f)) for f in sorted(ROLLOUTS.iterdir())})

    output_of(
        sys.executable,
        "-m",
        "pylatent",
        "export",
        store.path,
        "--to",
        "npz",
        "--out",
        tmp_path / "npz",
    )
    assert np.array_equal(np.load(tmp_path / "npz/init_z.npz")["mus"], store["mu"][[0, 160]])


def test_a_damaged_file_gives_one_line_and_a_non_zero_status(tmp_path):
    source = shutil.copytree(ROLLOUTS, tmp_path / "in")
    os.truncate(source / "0001.npz", 5000)
    result = run(
        find_tool("pylatent"), "extract", source, "--model", VAE, "--out", tmp_path / "out"
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(rf"error: {source}/0001.npz: is damaged .*\n", result.stderr)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("extract nowhere --model vae --out out", "nowhere: no such file or folder"),
        ("extract empty --model vae --out out", r"empty: is empty.*\.npz"),
        ("extract vae --model vae --out out", r"vae: holds nothing that pylatent reads.*\.npz"),
        ("extract rollouts --model nowhere --out out", "nowhere: no such file or folder"),
        ("extract rollouts --model rollouts/0000.npz --out out", "0000.npz: cannot be read as a"),
        ("extract rollouts --model vae/specs.json --out out", "specs.json: cannot be read as a"),
        ("extract rollouts --model vae --out vae", "vae: is not a store and holds other files"),
        ("extract rollouts --model vae --out vae/model.pt/out", "model.pt/out: .*Not a directory"),
        ("extract rollouts --model vae --out out --batch-size 0", "at least 1"),
        ("extract rollouts --model vae --out out --precision int8", "Choose from: fp32, tf32"),
        ("extract rollouts --model vae --out out --devices cpu --precision fp16", "needs a GPU"),
        ("extract rollouts --model vae --out out --devices tpu", "is not a list of devices"),
        ("extract rollouts --model vae --out out --devices cuda:99", "--devices cuda:99: "),
        ("extract rollouts --model vae --out out --share 2/2", "is not a share"),
        ("extract rollouts --model vae --out out --views blur", "list with commas of: mirror"),
        ("extract rollouts --model vae --out out --views 2 --cutout 65", "from 1 to 64"),
        ("extract rollouts --model vae --out out --store-dtype int8", "float32, float16"),
        ("extract rollouts --model vae --out out --size 32", "Its own size is 64x64"),
        ("verify vae", "vae: has no manifest.json"),
        ("export nowhere --to npz --out out", "nowhere: no such folder"),
        ("export vae --to npz --out out", "vae: has no manifest.json"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples"))
    (tmp_path / "examples/empty").mkdir()
    monkeypatch.setattr(sys, "argv", ["pylatent", *command.split()])
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        main()
    assert not (tmp_path / "examples/out").exists()


def test_the_readmes_python_runs(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    printed = run_python("\n".join([*blocks, "print(tuple(x.shape), len(store))"]), cwd=tmp_path)
    assert printed.splitlines()[-1] == "(8, 3, 64, 64) 256"
