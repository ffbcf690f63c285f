import pytest
from chaos.cluster import SHORT_WAITS
from chaos.run import run


@pytest.mark.slow
@pytest.mark.timeout(600)  # The harms keep their pace however busy the cores are.
def test_a_short_chaos(driver, tmp_path):
    (folder := tmp_path / "chaos").mkdir()
    found = run(600, 1, driver, folder, pause=1, settings=SHORT_WAITS)
    assert len(found.kinds) == 10 and len(found.harms) == 6
    assert found.endings.keys() >= {"result", "CancelledError", "KeyError", "TaskTimeoutError", "TaskCrashedError"}
