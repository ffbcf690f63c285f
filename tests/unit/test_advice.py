"""Advice from what the driver measured."""

import pytest
from standin import GB

from gpulease._model.events import Try
from gpulease._report.advice import advise, advise_on_loads


@pytest.mark.parametrize(("queued_at_once", "minutes_apart"), [(True, 10), (True, 0), (False, 10)])
def test_sharing_is_advised_only_where_it_would_save_real_time(queued_at_once, minutes_apart):
    starts = [n * minutes_apart * 60 for n in range(3)]
    figures = {"label": "command: 1 GPU", "leased_memory": 80 * GB, "peak_gpu_memory": 5 * GB}
    tries = [Try("a", ["0"], 0 if queued_at_once else at, at, at + 600, "succeeded", **figures) for at in starts]
    advice = "3 tasks (command: 1 GPU) peaked at 5 GB of 80 GB: with --gpu-memory 7GB, 11 would fit on each GPU."
    assert advise(tries) == ([advice] if queued_at_once and minutes_apart else [])


def test_no_advice_without_the_drivers_figures():
    assert advise([Try("a", ["0"], 0, 0, 1, "succeeded", leased_memory=80 * GB)]) == []


@pytest.mark.parametrize(("reloads", "at_work", "is_advised"), [(9, 3, True), (9, 600, False), (0, 3, False)])
def test_reloading_gets_advice_where_it_wastes_much(reloads, at_work, is_advised):
    model = {"name": "Net('a')", "loads": 10, "reloads": reloads, "loading_seconds": 20, "working_seconds": at_work}
    expected = "Net('a') was loaded again 9 times, which took 18 s, against 3 s at work."
    assert [text[: len(expected)] for text in advise_on_loads([model])] == [expected] * is_advised
