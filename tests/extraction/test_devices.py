"""Which share and which devices a process takes, from its options and its launcher's variables."""

import os
import subprocess
from functools import partial

import pytest
import torch
from helpers import EXAMPLES, write_episodes
from simulated_gpu import simulate

from pylatent import PylatentError, extract, train
from pylatent.extraction.options.devices import find_share, local_devices
from pylatent.store.summary import describe_run


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        for name, value in (pair.split("=") for pair in variables.split()):
            monkeypatch.setenv(name, value)

    for name in [name for name in os.environ if name.startswith(("SLURM_", "ENVIRONMENT"))]:
        monkeypatch.delenv(name)
    return set_variables


KUBEFLOW = "RANK=1 WORLD_SIZE=16 PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=8"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=1 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "1/4"),
        ("SLURM_PROCID=2 SLURM_NTASKS=3", "2/3"),
        ("SLURM_PROCID=0 SLURM_NTASKS=3 SLURM_JOB_ID=7 SLURM_STEP_ID=0", "0/3"),
        ("SLURM_PROCID=2 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=3 ENVIRONMENT=BATCH", "2/3"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH", "0/1"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7 ENVIRONMENT=production", "0/1"),
        ("SLURM_NTASKS=8", "0/1"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=4000", "0/1"),
        (KUBEFLOW, "1/2"),
        (f"{KUBEFLOW} RANK=11 LOCAL_RANK=3", "11/16"),
    ],
)
def test_the_launchers_variables_give_the_share(launch, variables, expected):
    launch(variables)
    assert (str(find_share(None).rank), str(find_share("0/1").rank)) == (expected, "0/1")


@pytest.mark.parametrize(("has_terminal", "expected"), [(True, "0/1"), (False, "0/4")])
def test_srun_starts_ranks_from_an_interactive_shell(launch, has_terminal, expected):
    ours, theirs = os.openpty()
    start = partial(os.login_tty, theirs) if has_terminal else os.setsid
    with subprocess.Popen(["sleep", "60"], preexec_fn=start) as task:
        launch("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=4000")
        launch(f"SLURM_TASK_PID={task.pid}")
        share = find_share(None)
        task.kill()
    os.close(ours)
    os.close(theirs)
    assert str(share.rank) == expected


def test_a_share_says_what_set_it_even_when_quiet(tmp_path, launch, vae, caplog):
    write_episodes(tmp_path / "in", [2] * 4)
    launch("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4")
    for _ in "a first run", "one with nothing to encode":
        caplog.clear()
        store = extract(tmp_path / "in", vae, tmp_path / "out", quiet=True)
        for text in caplog.text, describe_run(store, "out", store.manifest["runs"][-1])[0]:
            assert "0/4, as set by SLURM_PROCID and SLURM_STEP_NUM_TASKS" in text
            assert "`share='0/1'`" in text
    launch("SLURM_PTY_PORT=4000")
    assert len(extract(tmp_path / "in", vae, tmp_path / "out")["mu"]) == 8
    assert "encodes everything, since SLURM_PTY_PORT" in caplog.text


TORCHRUN = "RANK=5 WORLD_SIZE=16"
SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 SLURM_NODEID=2"
TASKS = f"{SRUN} SLURM_STEP_TASKS_PER_NODE"
SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_LOCALID=0 ENVIRONMENT=BATCH"


@pytest.mark.parametrize(
    ("variables", "share", "devices", "expected", "is_said"),
    [
        ("", None, None, "0 1 2 3", False),
        (f"{TORCHRUN} LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", None, None, "1", False),
        (f"{TORCHRUN} LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", None, "cuda", "1 3", False),
        (f"{TORCHRUN} LOCAL_RANK=5 LOCAL_WORLD_SIZE=8", None, None, "1", False),
        (f"{TORCHRUN} LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", None, None, "0 1 2 3", False),
        (f"{TORCHRUN} LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", None, "cuda:0,cuda:2", "2", False),
        (f"{TORCHRUN} LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", "0/1", None, "0 1 2 3", False),
        (f"{TORCHRUN} LOCAL_RANK=2", None, None, "2", True),
        (f"{TASKS}=2(x2),3", None, None, "1", False),
        (f"{TASKS}=2(x3),1", "5/7", None, "1 3", False),
        (f"{TASKS}=1(x7) SLURM_LOCALID=0", None, None, "0 1 2 3", False),
        (f"{SRUN} SLURM_GPUS_PER_TASK=a100:4", None, None, "0 1 2 3", False),
        (f"{TASKS}=2(x4) SLURM_GPUS_ON_NODE=8", None, None, "0 1 2 3", False),
        (f"{TASKS}=2(x4) SLURM_GPUS_ON_NODE=4", None, None, "1 3", False),
        (f"{TASKS}=2(x4) SLURM_GPUS_ON_NODE=4", None, "cuda:0,cuda:1", "1", False),
        (SBATCH, "3/4", None, "3", True),
        (KUBEFLOW, None, None, "0 1 2 3", False),
        ("", "1/2", None, "1 3", True),
        ("", "0/2", "cuda:0,cuda:1,cuda:2", "0 1 2", False),
    ],
)
def test_a_rank_takes_all_of_four_gpus_that_are_its_own(
    monkeypatch, launch, caplog, variables, share, devices, expected, is_said
):
    simulate(monkeypatch, count=4)
    launch(variables)
    assert local_devices(devices, find_share(share)) == tuple(f"cuda:{n}" for n in expected.split())
    assert ("of 4 visible GPUs" in caplog.text) == is_said
    is_divided = "," in (devices or "") and devices.count(",") >= len(expected.split())
    assert ("other ranks take the rest" in caplog.text) == is_divided


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_card_that_torch_cannot_drive_is_a_clear_error_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(PylatentError, match=r"^cuda:0: torch .* cannot compute .*`devices='cpu'`"):
        extract(EXAMPLES / "rollouts", EXAMPLES / "vae", tmp_path / "out")
    with pytest.raises(PylatentError, match=r"^cuda: torch .* cannot compute .*`device='cpu'`"):
        train(EXAMPLES / "rollouts", tmp_path / "out")
    assert not (tmp_path / "out").exists()
