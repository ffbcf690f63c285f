import chaos
import pytest


@pytest.mark.slow
def test_a_short_chaos(driver, scratch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch))
    endings, harms = chaos.run(500, 1, driver, str(scratch))
    assert set(endings) == {"result", "cancelled", "ZeroDivisionError", "TaskTimeoutError", "TaskCrashedError"}
    assert harms["GPUs failed"] == 3 and harms["workers killed"]
