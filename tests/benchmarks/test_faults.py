"""A sample of the fault suite. It runs in a process of its own, since it forks and patches."""

import sys

import pytest
from helpers import ROOT, output_of, run_python

_WITH_BROKEN_PROTOCOLS = """
from unittest.mock import patch
from benchmarks.endurance.faults.suite import faults
from pylatent.extraction.resume import valid
from pylatent.store.writing import cleanup, writer

create = writer.create_file

def delete_before_the_commit(self, *arguments, **options):
    for name in writer.list_shards(self.folder).keys() - self.shards.keys():
        writer.delete_file(cleanup.shard_file(self.folder, name))
    return commit(self, *arguments, **options)

commit = writer.StoreWriter.commit
breakages = [
    (writer.StoreWriter, "commit", delete_before_the_commit),
    (writer, "create_file", lambda *arguments: create(*arguments) or True),
    (valid, "_unchanged", lambda source, stored, *others: stored),
]
for breakage in breakages:
    with patch.object(*breakage):
        try:
            faults(count=100, seed=0)
        except SystemExit as error:
            print(str(error).splitlines()[0])
"""


@pytest.mark.parametrize(("storage", "count"), [("disk", 12), ("s3", 4)])
def test_no_fault_loses_doubles_or_stales_a_row(storage, count):
    command = sys.executable, "-m", "benchmarks.endurance", "faults"
    output = output_of(*command, "--storage", storage, "--count", count, cwd=ROOT)
    assert output.startswith(f"{count} faults on ")


def test_the_suite_notices_an_early_deletion_a_lost_race_and_a_stale_row():
    errors = run_python(_WITH_BROKEN_PROTOCOLS, cwd=ROOT).splitlines()
    assert [line.partition(" ")[0] for line in errors] == ["error:"] * 3, errors
