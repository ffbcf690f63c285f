"""Advice from what the driver measured."""

import pytest
from standin import GB

from gpulease._model.tries import Try
from gpulease._report.advice import advise


@pytest.mark.parametrize(("queued_at_once", "minutes_apart"), [(True, 10), (True, 0), (False, 10)])
def test_sharing_is_advised_only_where_it_would_save_real_time(queued_at_once, minutes_apart):
    starts = [n * minutes_apart * 60 for n in range(3)]
    figures = {"label": "command: 1 GPU", "leased_memory": 80 * GB, "peak_gpu_memory": 5 * GB}
    tries = [Try("a", ["0"], 0 if queued_at_once else at, at, at + 600, "succeeded", **figures) for at in starts]
    advice = "3 tasks (command: 1 GPU) peaked at 5 GB of 80 GB: with --gpu-memory 7GB, 11 would fit on each GPU."
    assert advise(tries) == ([advice] if queued_at_once and minutes_apart else [])


def test_no_advice_without_the_drivers_figures():
    assert advise([Try("a", ["0"], 0, 0, 1, "succeeded", leased_memory=80 * GB)]) == []
