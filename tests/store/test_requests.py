"""How many requests a job makes to its store, since each may take 50 ms."""

from remote_sources import Traffic
from store_jobs import Job, contents

from pylatent.io.locations import locate


def test_a_job_makes_few_requests_to_start_and_commit(tmp_path, bucket, monkeypatch):
    job, traffic = Job(tmp_path / "in", locate(bucket) / "out"), Traffic(monkeypatch)
    for added, most in (["a.png", "b.png"], 38), ([], 30), (["c.png"], 44):
        job.add(*added)
        traffic.clear()
        store = job.run()
        assert 0 < traffic.requests.total() <= most, traffic.requests
        assert contents(store) == job.expected()
