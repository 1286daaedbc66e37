"""What a rerun takes for the same source."""

import pytest
from remote_sources import upload
from store_jobs import Job, contents

from pylatent import PylatentError, extract, open_dataset
from pylatent.io.locations import locate


@pytest.mark.parametrize("out", ["latents", ".latents", "outputs/latents"])
def test_a_store_inside_its_source_gains_no_version_from_a_rerun(tmp_path, out):
    job = Job(tmp_path, tmp_path / out)
    job.add("a/0.png", "b/0.png")
    assert [job.run().manifest["version"] for _ in range(3)] == [1, 1, 1]
    assert job.run().manifest["classes"] == ["a", "b"]


def test_a_remote_store_inside_its_source_gains_no_version_either(tmp_path, bucket):
    job = Job(tmp_path, locate(bucket) / "in/latents")
    job.add("0.png", "1.png")
    job.source = upload(tmp_path, f"{bucket}/in")
    assert [job.run().manifest["version"] for _ in range(2)] == [1, 1]


def test_an_image_in_a_stores_folder_is_still_read(tmp_path):
    job = Job(tmp_path, tmp_path / "latents")
    job.add("a/0.png", "a/1.png")
    job.run()
    job.add("latents/1.png")
    assert list(open_dataset(tmp_path).by_path) == ["a/0.png", "a/1.png", "latents/1.png"]


def test_a_pattern_that_is_narrowed_to_one_file_needs_only_prune(tmp_path):
    job = Job(tmp_path / "in", tmp_path / "out")
    job.add("0.png", "1.png", "2.png")

    def run(name, **options):
        return contents(extract(job.source / name, job.models[1], job.out, **options))

    run("{0..2}.png")
    with pytest.raises(PylatentError, match=r"holds 2 rows.*prune=True"):
        run("1.png")
    assert run("1.png", prune=True) == {"1.png": 2}
    assert run("*.png") == job.expected()
