"""An extraction on a two-node Ray cluster that loses a node. test_ray.py isolates and runs it."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
from helpers import EXAMPLES, wait_for
from ray.cluster_utils import Cluster

import pylatent
from pylatent.extraction import plan

folder = Path(sys.argv[1])
plan.UNIT_ROWS = 2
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


vae.register_forward_pre_hook(note_the_node)
cluster = Cluster()
options = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
try:
    os.environ["NODE"] = "yes"
    head = cluster.add_node(include_dashboard=False, **options)
    second = cluster.add_node(**options)
    del os.environ["NODE"]
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(pylatent.extract, folder / "in", vae, folder / "out", ray=cluster.address)
        wait_for(lambda: batches_on(second) > 5 or job.done())
        second.kill_all_processes(check_alive=False, allow_graceful=False)
        at_the_loss = len(list((folder / "out/shards").iterdir()))
        job.result()
    print(json.dumps([at_the_loss, batches_on(head), batches_on(second)]))
finally:
    cluster.shutdown()
