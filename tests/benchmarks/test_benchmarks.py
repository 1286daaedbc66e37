"""The benchmarks' own logic. CI runs the suite itself with --quick. No speed is asserted."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT
from PIL import Image

from benchmarks import encoders, publish
from benchmarks.gpu import arrays
from benchmarks.harness import contest, record, timing
from benchmarks.harness.contest import EAGER, LIMIT, ORT, OURS
from benchmarks.harness.runtimes import Runtimes
from benchmarks.harness.standings import seconds_of
from benchmarks.harness.subjects import SUBJECTS, example_frames
from benchmarks.reporting import chart, report, targets

CPU = torch.device("cpu")


def timed(seconds, absent=None):
    times = {name: {"median": s, "low": 0.9 * s, "high": 1.1 * s} for name, s in seconds.items()}
    return {"items": 1000, "times": times, "absent": absent or {}}


def page_of(tables):
    return report.page({"section": record.new_section(3) | {"tables": tables}})


@pytest.fixture
def taking(monkeypatch):
    """Makes calls that take so long by a clock that nothing else moves."""
    clock = SimpleNamespace(now=0.0, calls=[], sleep=lambda _: None, process_time=lambda: 0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(timing, "time", clock)

    def make(*seconds):
        def call():
            clock.now += seconds[clock.calls.count(call) % len(seconds)]
            clock.calls.append(call)

        return call

    make.calls = clock.calls
    return make


def test_contenders_take_turns_and_get_the_median_and_quartiles(taking):
    steady, noisy = taking(2), taking(1, 9, 3, 5, 4)
    times = timing.race({"steady": steady, "noisy": noisy}, 5)
    assert taking.calls == [steady, noisy] * 5
    assert times["noisy"] == {"median": 4, "low": 3, "high": 5}


def test_a_contenders_fastest_ways_reach_the_final(taking):
    ways = {OURS: taking(9), **{f"peer: {s}": taking(s) for s in (4, 1, 3, 2)}}
    result = contest.tuned_contest(ways, 1, 3, {})
    assert list(result["times"]) == [OURS, "peer: 1", "peer: 2"]
    assert result["heats"] == {f"peer: {s}": s for s in (1, 2, 3, 4)}


def test_a_call_that_stands_for_a_larger_job_is_timed_once(taking):
    call = taking(2)
    rows = {"short": ({"a": call}, 1), "long": ({"a": contest.Scaled(call, 4)}, 4)}
    table = contest.side_by_side(rows, 3, {})
    assert [seconds_of(x, "a") for x in table.values()] == [2, 8]
    assert len(taking.calls) == 3


def test_a_turn_waits_for_threads_that_still_spin(monkeypatch):
    readings = iter([0, 0.012, 0.012, 0.02, 0.02, 0.02, "unread"])
    clock = SimpleNamespace(sleep=lambda _: None, process_time=readings.__next__)
    monkeypatch.setattr(timing, "time", clock)
    timing.wait_until_idle()
    assert list(readings) == ["unread"]


@pytest.mark.parametrize(
    "spoil", [lambda x: x * 1.001, lambda x: x.flip(0), lambda x: x * torch.nan]
)
def test_a_contender_that_disagrees_is_refused(spoil):
    model, frames = SUBJECTS["Burgess"].model(), example_frames(200)[::50]
    right = encoders.as_users_call_it(model)
    runs = {"right": right, "wrong": lambda x: [[*map(spoil, right(x)[0])]]}
    with pytest.raises(AssertionError, match=r"float64: \{'wrong': [^,]*\}"):
        encoders.checked_errors(runs, model, frames, 1e-4)


def test_bfloat16_is_raced_in_bfloat16_and_a_peer_without_it_is_absent():
    subject = SUBJECTS["Burgess"]._replace(batch_sizes=(1,), frames_per_core=1)
    runtimes = Runtimes(subject.model(), torch.bfloat16)
    result = encoders.batches(subject, runtimes, [EAGER, ORT], rounds=1)
    assert {*map(contest.contender_of, result["times"])} == {OURS, EAGER}
    assert "bfloat16" in result["absent"][ORT]
    assert min(result["errors"].values()) > 1e-4


def test_a_peer_that_is_not_installed_is_shown_as_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    absent = contest.not_installed([EAGER, ORT])
    page = page_of({"episodes": {"m": timed({OURS: 1, "research script": 25}, absent)}})
    assert "| m | 1,000 ±10% | 40.0 ±10%, **25.0x** | absent |" in page
    assert "Absent (not installed): ONNX Runtime." in page
    assert "| ONNX Runtime | 2.00x | absent | - |" in page


def test_targets_and_losses_are_judged_against_the_best_way_of_the_best_peer():
    seconds = {OURS: 1, "model.encode": 4, EAGER: 3.5, f"{ORT}: a": 9, f"{ORT}: b": 3, LIMIT: 0.1}
    tables = {"float32": {"Burgess": timed(seconds | {"OpenVINO": 5})}}
    judged = [
        (verdict.ours, verdict.peer, verdict.ratio, verdict.goal)
        for verdict in targets.verdicts(tables)
    ]
    assert judged == [(OURS, ORT, 3, 2), ("model.encode", ORT, 0.75, 2)]
    assert [loss[2:5] for loss in targets.losses(tables)] == [("model.encode", ORT, 0.75)]


def test_telemetry_is_off_before_either_runtime_loads():
    script = (
        "import os, sys, benchmarks\n"
        "assert not {'onnxruntime', 'openvino'} & sys.modules.keys()\n"
        "from openvino.tools.ovc import telemetry_utils\n"
        "print(telemetry_utils.tm.__name__, os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    environment = {"OPENVINO_TELEMETRY_OPTOUT": "1"}  # so that a failure sends nothing either
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    assert output.split() == [b"openvino.tools.ovc.telemetry_stub", b"1"]


def test_the_gpu_benchmarks_run_on_a_cpu_without_the_peers_packages(monkeypatch):
    for module in "onnx", "onnxruntime", "openvino", "torchvision", "kornia", "cv2", "nvidia.dali":
        monkeypatch.setitem(sys.modules, module, None)
    encoder = arrays.encoder(SUBJECTS["Burgess"], CPU, "bf16", [EAGER], 1)
    tables = {
        "gpu kernels": {"tiny": arrays.kernel((4, 16, 16, 3), CPU, ["cpu"], [EAGER, "DALI"], 1)},
        "gpu encoders": {"Burgess": encoder},
        "gpu episodes": {"few": arrays.extraction(CPU, 2, 5, ["bf16"], 1)},
    }
    peers = [(verdict.peer, verdict.ratio is not None) for verdict in targets.verdicts(tables)]
    assert peers == [(LIMIT, 1), (EAGER, 1), ("torch.compile", 0), *[("research script", 1)] * 2]
    assert "Absent (not installed): DALI." in page_of(tables)
    assert min(encoder["errors"].values()) > 1e-4


def test_the_docs_and_the_chart_show_the_committed_results():
    results = record.load(ROOT / publish.JSON)
    for file, expected in publish.documents(results, ROOT):
        assert file.read_text("utf-8") == expected
    with Image.open(ROOT / publish.CHART) as picture:
        assert picture.info["Description"] == json.dumps(chart.contents(record.all_tables(results)))


def test_each_job_that_a_peer_wins_is_told_once_with_its_larger_loss():
    section = record.new_section(2)
    section["tables"]["float32"] = {"FCN5": timed({OURS: 5, "model.encode": 8, EAGER: 4})}
    section["tables"]["loader"] = {"a": timed({OURS: 5, EAGER: 4}), "b": timed({OURS: 1, EAGER: 4})}
    assert publish.losses({"section": section}).splitlines() == [
        "- Encoding batches with FCN5: 0.50x the speed of eager torch.",
        "- Training loader (a): 0.80x the speed of eager torch.",
    ]


def test_a_billion_images_are_sized_from_the_rate_of_one_core():
    section = record.new_section(2)
    section["hardware"]["threads"] = 2
    section["tables"]["float32"] = {"FCN5": timed({OURS: 5})}  # 200 images/s
    assert "| FCN5 encoder | 100 | 2,800 | 11 |" in publish.sizing({"encoders": section})


def test_publishing_changes_only_what_is_generated_and_refuses_a_quick_run(tmp_path):
    (tmp_path / "docs").mkdir()
    names = "performance", "benchmark-results"
    pages = [tmp_path / "README.md", *(tmp_path / f"docs/{name}.md" for name in names)]
    block = f"{publish.BEGIN}stale\n{publish.END}\n"
    for page in *pages, tmp_path / "docs/sizing.md":
        blocks = f"{block}between\n{block}" if page.stem == "performance" else block
        page.write_text(f"before\n{blocks}after\n")
    results = {name: record.new_section(2) for name in publish.SECTIONS}
    results["loader"]["rounds"] = 1
    with pytest.raises(SystemExit, match="no timings of loader"):
        publish.publish(results, tmp_path)
    assert all("stale" in page.read_text() for page in pages)

    results["loader"]["rounds"] = 2
    results["loader"]["tables"]["loader"] = {"CIFAR-shaped": timed({OURS: 0.001, EAGER: 0.007})}
    publish.publish(results, tmp_path)
    assert record.load(tmp_path / publish.JSON) == results
    for page in pages:
        text = page.read_text("utf-8")
        assert text.startswith("before\n")
        assert text.endswith("\nafter\n")
        assert "stale" not in text
        assert "| 1,000,000 " in text
        assert "**7.0x**" in text
    assert f"{publish.END}\nbetween\n{publish.BEGIN}No peer was faster" in pages[1].read_text(
        "utf-8"
    )
    with Image.open(tmp_path / publish.CHART) as picture:
        assert "1,000,000" in picture.info["Description"]
