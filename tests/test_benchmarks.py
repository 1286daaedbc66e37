"""The benchmarks' own logic. They check their contenders' outputs; no time is asserted."""

import json

import torch
from helpers import ROOT

from benchmarks import gpu, report


def test_the_gpu_benchmarks_run_on_a_cpu():
    cpu = torch.device("cpu")
    kernels = {"tiny": gpu.kernel((4, 16, 16, 3), cpu, ["cpu"], rounds=2)}
    whole = gpu.extraction(cpu, episodes=2, frames=5, rounds=2, precisions=["bf16"])
    peers = [target["peer"] for target in gpu.targets(kernels, whole, ["cpu"])]
    assert peers == ["copy", "eager torch", "torch.compile", "research script"]


def test_a_target_is_judged_against_the_peers_best_form():
    seconds = {
        "cuda": 2,
        "copy": 1.8,
        "eager torch: a": 9,
        "eager torch: b": 7,
        "torch.compile: a": 3,
    }
    kernels = {"shape": {name: {"median": time} for name, time in seconds.items()}}
    whole = {"pylatent": {"median": 1}, "research script": {"median": 12}}
    judged = [(one["ratio"], one["met"]) for one in gpu.targets(kernels, whole, ["cuda"])]
    assert judged == [(0.9, True), (3.5, False), (1.5, True), (12, True)]


def test_the_documented_tables_are_the_committed_results():
    results = json.loads((ROOT / "benchmarks/results/cpu.json").read_text())
    assert "\n".join(report.tables(results)) in (ROOT / "docs/performance.md").read_text("utf-8")
