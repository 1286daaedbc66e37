"""`make gpu-check`, as far as it goes without a GPU."""

import os
import re
import shutil
import sys
import tomllib
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, output_of, run

from benchmarks.gpu import checks, photos
from benchmarks.gpu.cases import CASES, VAE
from benchmarks.harness import record
from benchmarks.harness.contest import LIMIT, OURS, SCRIPT
from benchmarks.harness.timing import summarise
from benchmarks.reporting import report

NEEDED = re.search(r'needed="([^"]*)"', (ROOT / ".ci/gpu-check").read_text())[1].split()


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """A run in which only the packages that the script asks for can be imported."""
    folder = tmp_path_factory.mktemp("check")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = chain(project["dependencies"], *project["optional-dependencies"].values())
    names = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in listed}
    for name in names - {*NEEDED, "pylatent", "pillow"}:  # which is needed as PIL
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name}', name='{name}')")
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    program = ROOT / "tests/support/gpu_check_on_cpu.py"
    printed = output_of(sys.executable, program, folder, env=environment)
    results = record.load(folder / "gpu.json")
    return SimpleNamespace(folder=folder, printed=printed, results=results, **results["gpu"])


def test_a_benchmark_that_goes_wrong_is_recorded_and_the_next_one_runs(check):
    assert {name: (step["outcome"], step["note"]) for name, step in check.steps.items()} == {
        "passed": ("passed", ""),
        "not run": ("not run", ""),
        "raises": ("error", "ValueError: saved so far: gpu kernels"),
        "crashes": ("error", "Its process ended with status 3."),
        "hangs": ("timed out", ""),
        **dict.fromkeys(["kernels", "fp32", "bf16", "workers"], ("done", "")),
    }
    assert "| hangs | timed out |" in report.page(check.results)


def test_a_step_that_times_out_keeps_its_output_and_leaves_no_process(check):
    assert "waiting\ngpu-check: hangs: timed out" in check.printed
    status = Path("/proc", (check.folder / "pid").read_text().strip(), "status")
    assert not status.exists() or "zombie" in status.read_text()


def test_only_a_failed_or_unfinished_check_fails_it_and_nothing_starts_too_late(check):
    assert check.printed.splitlines()[-1] == "True False False"
    outcomes = [
        x["outcome"] for x in record.load(check.folder / "late.json")["gpu"]["steps"].values()
    ]
    assert outcomes == ["timed out", *["not run"] * 7]


def test_extract_and_the_script_agree_and_are_timed_apart_from_their_set_up(check):
    exact, rounded = (check.tables["gpu photos"][row] for row in ("ResNet, fp32", "VAE, bf16"))
    assert exact["difference"] < 1e-5
    assert rounded["runs"][OURS]["settings"]["precision"] == "bf16"
    for contest in exact, rounded:
        ours, theirs = contest["runs"][OURS], contest["runs"][SCRIPT]
        assert ours["frames_encoded"] == contest["items"] >= 4
        prepare = ours["stage_seconds"]["prepare"]
        assert contest["times"][OURS]["median"] == pytest.approx(ours["seconds"] - prepare, 1e-3)
        assert ours["setup_seconds"] >= prepare
        fastest = min(theirs["tuning"], key=lambda candidate: candidate["seconds"])
        assert (theirs["encoder"], len(theirs["tuning"])) == (fastest["memory_format"], 2)


def test_two_workers_share_one_device(check):
    runs = check.tables["gpu workers"]["ResNet, fp32"]["runs"].values()
    assert [x["settings"]["devices"] for x in runs] == [["cpu"], ["cpu", "cpu"]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: {"mu": x[:-1]},
        lambda x: {"mu": x[[1, 0, *range(2, len(x))]]},
        lambda x: {"mu": x * np.nan},
        lambda x: {"mu": x, "other": x},
    ],
    ids=["a lost row", "two swapped rows", "NaN", "another field"],
)
def test_latents_that_differ_are_refused(spoil):
    latents = np.random.default_rng(0).normal(size=(10_000, 2, 4))
    difference = photos.checked_difference({"mu": latents * 1.01}, {"mu": latents}, "bf16")
    assert difference == pytest.approx(0.01)
    with pytest.raises(AssertionError):
        photos.checked_difference(spoil(latents), {"mu": latents}, "bf16")


def test_the_report_judges_each_target():
    def contest(times, busy=0, decode=0):
        stages = {"read": 0, "decode": decode}
        ours = {"setup_seconds": 3, "batch_size_used": 8, "encoder": "a graph", "gpu_busy": busy}
        times = {name: summarise([seconds]) for name, seconds in times.items()}
        runs = {OURS: ours | {"stage_seconds": stages}}
        return {"items": 10, "times": times, "absent": {}, "runs": runs}

    tables = {
        "gpu kernels": {"batch": contest({OURS: 1, LIMIT: 0.88})},
        "gpu photos": {
            f"{VAE}, bf16": contest({OURS: 2, SCRIPT: 3.2}, busy=0.95),
            f"{VAE}, fp32": contest({OURS: 2, SCRIPT: 2.8}, busy=0.5, decode=1),
            "ResNet": contest({OURS: 2, SCRIPT: 2}, busy=0.5, decode=1.9),
        },
        "A new table": {"job": contest({OURS: 2, "peer": 1})},
    }
    page = report.page({"gpu": record.new_section(1) | {"tables": tables}})
    for line in [
        "| a copy | 0.90x | 0.88x | **missed** |",
        "bf16 | pylatent | DataLoader script | 1.50x | 1.60x | met |",
        "fp32 | pylatent | DataLoader script | 1.50x | 1.40x | **missed** |",
        "bf16 | pylatent | - | 90% | 95.0% | met |",
        "fp32 | pylatent | - | 90% | 50.0% | **missed** |",
        "| ResNet | pylatent | - | 90% | 50.0% | decoding is the limit |",
        "| ResNet | pylatent | 3 s | 50% | 8 | a graph |",
        "### A new table\n\nIn items/s",
    ]:
        assert line in page


@pytest.mark.parametrize(
    ("program", "outcome", "note"),
    [
        (None, "not run", "is not on PATH"),
        ("echo Error: Device not supported; exit 1", "not run", "checked nothing"),
        ("echo 1 passed; echo == ERROR SUMMARY: 2 errors; exit 1", "failed", "SUMMARY: 2 errors"),
        ("echo cache off: $PYTORCH_NO_CUDA_MEMORY_CACHING", "passed", "cache off: 1"),
    ],
)
def test_the_sanitizers_findings_are_told_from_its_absence(
    tmp_path, monkeypatch, program, outcome, note
):
    monkeypatch.setenv("PATH", str(tmp_path))
    if program:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    found = checks.run_sanitizer()
    assert found[0] == outcome
    assert note in found[1]


def test_the_steps_name_what_exists_and_none_twice():
    file, name = checks.SANITIZED.removesuffix("[cuda]").split("::")
    assert f"def {name}(backend)" in (ROOT / file).read_text()
    names = [*checks.all_checks(), *(case.name for case in CASES)]
    assert file in names
    assert len(set(names)) == len(names)


def test_the_script_names_all_missing_packages_before_it_builds(tmp_path):
    script = shutil.copytree(ROOT / ".ci", tmp_path / ".ci") / "gpu-check"
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    result = run(script, env=os.environ | {"PYTHON": str(python), "WHEELS": ""})
    assert result.returncode == 1
    assert f"lacks {' '.join(NEEDED)}. Name a folder of their wheels" in result.stderr
