"""An extraction on a two-node Ray cluster that loses a node. test_ray.py isolates and runs it.

The nodes share only an S3 server. Later jobs have buckets and captions, videos, and a LeRobot
dataset. The stores are copied from there at the end, to be checked.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import fsspec
import ray
import torch
from episode_sources import number_model
from helpers import EXAMPLES, wait_for
from object_storage import moto_server, new_bucket, s3_environment
from ray.cluster_utils import Cluster
from remote_sources import upload

import pylatent
from pylatent.extraction import plan
from pylatent.io.locations import locate
from pylatent.store.files import list_shards

folder = Path(sys.argv[1])
plan.UNIT_ROWS = 8
vae, marks = pylatent.load_model(EXAMPLES / "vae"), folder / "nodes"
marks.mkdir()


def note_the_node(module, inputs):
    """Holds the first node back until the second has joined in, so that the loss is in mid-job."""
    if node := os.environ.get("NODE") and ray.get_runtime_context().get_node_id():
        with (marks / node).open("a") as file:
            file.write(".")
        if len(list(marks.iterdir())) < 2:
            time.sleep(0.5)


def batches_on(node):
    return (marks / node.node_id).stat().st_size if (marks / node.node_id).exists() else 0


def add_node(cluster, name, **options):
    """Give each node its own temporary folder, or it would take the other's downloads from it."""
    (folder / name).mkdir()
    with patch.dict(os.environ, NODE="yes", TMPDIR=str(folder / name)):
        return cluster.add_node(
            num_cpus=1, object_store_memory=80 << 20, node_ip_address="127.0.0.1", **options
        )


vae.register_forward_pre_hook(note_the_node)
with moto_server() as endpoint, ExitStack() as stack:
    os.environ |= s3_environment(endpoint) | {"RAY_TMPDIR": tempfile.gettempdir()}
    bucket = new_bucket("ray")
    source, out = upload(folder / "in", f"{bucket}/in"), f"{bucket}/out"
    shutil.rmtree(folder / "in")
    stack.callback((cluster := Cluster()).shutdown)
    head, second = add_node(cluster, "head", include_dashboard=False), add_node(cluster, "second")
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(pylatent.extract, source, vae, out, ray=cluster.address)
        wait_for(lambda: batches_on(second) > 5 or job.done(), seconds=400)
        second.kill_all_processes(check_alive=False, allow_graceful=False)
        at_the_loss = len(list_shards(locate(out)))
        job.result()
    fsspec.filesystem("s3").get(out, str(folder / "out"), recursive=True)
    photos, out = upload(folder / "photos", f"{bucket}/photos"), f"{bucket}/buckets"
    model = pylatent.wrap_module(torch.nn.AvgPool2d(8), 64)
    pylatent.extract(photos, model, out, ray=cluster.address, fit="buckets", bucket_step=16)
    fsspec.filesystem("s3").get(out, str(folder / "buckets"), recursive=True)
    for name in "videos", "robot":
        source, out = upload(folder / name, f"{bucket}/{name}"), f"{bucket}/{name}-out"
        pylatent.extract(source, number_model(), out, ray=cluster.address)
        fsspec.filesystem("s3").get(out, str(folder / f"{name}-out"), recursive=True)
    print(json.dumps([at_the_loss, batches_on(head), batches_on(second)]))
