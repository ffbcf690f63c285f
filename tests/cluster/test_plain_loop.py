"""Projects that are made at random give the same results with gpulease as with a plain loop."""

import pytest
from project_maker import as_a_script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "seeds", "steps"), [("map", range(4), 12), ("submit", range(5, 9), 12), ("new", [10], 3)]
)
def test_projects_give_the_plain_loops_results(tmp_path, way, seeds, steps):
    assert as_a_script(tmp_path, seeds, way, steps) == as_a_script(tmp_path, seeds, "loop", steps)
