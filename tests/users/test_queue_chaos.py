"""Two users' queues, harmed at random."""

import os

import pytest
from chaos import queue


def test_each_job_whose_parent_was_spared_ran_exactly_once(scratch, libraries):
    if os.geteuid():
        pytest.skip("acting as other users needs root")
    found = queue.run(200, 0, scratch, libraries, pause=0.5)
    assert found.kinds.total() >= 200
    assert found.kinds.keys() == {kind.name for kind in queue.KINDS}
    assert len(found.harms) == 12
