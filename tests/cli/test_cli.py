import os
import re
import shutil
import sys
import tarfile

import numpy as np
import pytest
from helpers import EXAMPLES, ROOT, assert_store_holds, find_tool, output_of, run, run_python
from PIL import Image
from typer.testing import CliRunner

from pylatent import open_store
from pylatent.cli import app, main
from pylatent.store.manifest import read_manifest, write_manifest

ROLLOUTS, VAE = EXAMPLES / "rollouts", EXAMPLES / "vae"


def test_extract_shows_progress_and_a_summary_and_export_follows(tmp_path):
    result = run(
        *(find_tool("pylatent"), "extract", ROLLOUTS, "--model", VAE, "--out", "[b]é"),
        cwd=tmp_path,
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"},
    )
    assert result.returncode == 0, result.stderr
    assert "Loading PyTorch" in result.stderr
    assert re.search(r"256/256 frames, [\d,.]+ frames/s, 0:00:00 left", result.stderr)
    assert re.fullmatch(
        r"\[b\]é holds 256 frames of 2 episodes: mu \(256, 32\), logvar \(256, 32\)\n"
        r"Action order: frame-first \(2 in the zhoubin layout\)\n"
        r"Encoded 256 frames in .* s: .* frames/s after .* s of set-up\n"
        r"(Encoder.*\n)*"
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
    options = "--model", VAE, "--out", tmp_path / "out", "--quiet"
    result = run(find_tool("pylatent"), "extract", source, *options)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(
        rf"error: {source}/0001.npz: is damaged .* --allow-skips .*\n", result.stderr
    )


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


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def photos(tmp_path):
    for number, path in enumerate(["cat/a.png", "cat/b.png", "dog/c.png"]):
        (tmp_path / "in" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (number, 0, 0)).save(tmp_path / "in" / path)
    return tmp_path / "in"


def test_a_log_gets_the_steps_as_plain_lines_unless_quiet(photos, tmp_path):
    command = "extract", photos, "--model", VAE, "--out", tmp_path / "out", "--overwrite"
    result = invoke(*command)
    assert re.fullmatch(
        r"Loading PyTorch\n([\w ]+\n)*Encoding: 0/3 \w+\n([\w ]+\n)*", result.stderr
    )
    assert re.search(r"Encoded 3 images in .* images/s", result.stdout)
    assert invoke(*command, "--quiet").output == ""
    assert invoke("verify", tmp_path / "out").stderr.startswith("Loading PyTorch\n")
    assert invoke("verify", tmp_path / "out", "--quiet").stderr == ""


def test_errors_skips_and_summaries_name_flags_and_the_manifest_keywords(tmp_path):
    source, out = shutil.copytree(ROLLOUTS, tmp_path / "in"), tmp_path / "out"
    (source / "`out`.npz").write_bytes((source / "0001.npz").read_bytes()[:5000])
    command = "extract", source, "--model", VAE, "--out", out
    failed, skipped = invoke(*command), invoke(*command, "--allow-skips")
    assert (failed.exit_code, skipped.exit_code) == (1, 0)
    for result in failed, skipped, invoke("info", out):
        assert re.search(r"in/`out`\.npz: is damaged .* --exclude", result.output)
    assert "`exclude`" in read_manifest(out)["failures"]["`out`.npz"]
    shutil.rmtree(source)
    assert "--source" in invoke("verify", out).stdout


def test_info_leads_with_the_contents_and_names_the_last_encoder(photos, tmp_path):
    out = tmp_path / "out"
    (photos / "notes.txt").touch()
    for _ in range(2):
        invoke("extract", photos, "--model", VAE, "--out", out)
    manifest = read_manifest(out)
    manifest["runs"][0] |= {"encoder": "the module", "encoder_fallbacks": ["It does not trace."]}
    write_manifest(out, manifest)
    contents, details = invoke("info", out).stdout.split("\n\n")
    assert contents.splitlines() == [
        "Store: finished, with 3 images",
        "Latents: mu float32 (32,), logvar float32 (32,)",
        "Labels: labels int64 ()",
        f"Model: {VAE} (burgess)",
        "Classes: 2 (cat, dog)",
        "Ignored: 1 (not an image): notes.txt",
    ]
    assert details.endswith("Encoder: the module\nEncoder fallback: It does not trace.\n")

    shutil.rmtree(out / "versions")
    write_manifest(out, manifest | {"complete": False, "rows": 0})
    (out / f"shards/{'0' * 32}.safetensors").write_bytes(b"damaged")
    assert invoke("info", out).stdout.startswith("Store: unfinished, with 3 rows so far")
    write_manifest(out, manifest | {"complete": False, "recipe": manifest["recipe"] | {"new": 1}})
    assert invoke("info", out).stdout.startswith("Store: unfinished, with 0 rows so far")


def test_info_tells_a_tar_from_a_checkpoint_and_a_models_folder_from_a_store(photos, tmp_path):
    with tarfile.open(tmp_path / "some.tar", "w") as archive:
        archive.add(photos, "photos")
    assert "3 images" in invoke("info", tmp_path / "some.tar").stdout
    model = shutil.copytree(VAE, tmp_path / "vae")
    (model / ".lock").touch()
    for path in model, shutil.copy(VAE / "model.pt", tmp_path / "best.tar"):
        assert "Architecture: burgess" in invoke("info", path).stdout


def test_the_readmes_python_runs(tmp_path):
    for folder in "examples", "docs":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    printed = run_python("\n".join([*blocks, "print(tuple(x.shape), len(store))"]), cwd=tmp_path)
    assert printed.splitlines()[-1] == "(8, 3, 64, 64) 256"
