import csv
import io
import re

import pytest

from gpulease._jobs.results.logs import cause_of_failure, last_matches
from gpulease._jobs.results.table import sort_jobs, write_csv

TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n    raise ValueError("nan")\n'
EXIT = "exited with status 1"


def job(id, **fields):
    blank = {"state": "succeeded", "name": "", "command": "c", "reason": "", "priority": 0, "gpus": [], "restarts": []}
    return blank | {"id": id, "started": None, "folder": "/", "code": [], "params": {}, "values": {}} | fields


@pytest.mark.parametrize(
    ("log", "reason", "cause"),
    [
        (f"{TRACEBACK}RuntimeError: CUDA error: x\nFor debugging consider y\n\n", EXIT, "RuntimeError: CUDA error: x"),
        (f"{TRACEBACK}KeyError: 1\nwandb: Synced 4 files\nbye\n", EXIT, "KeyError: 1"),
        (f"{TRACEBACK}KeyError: 1\nretrying\nloss is NaN\nsaved\n", EXIT, "loss is NaN"),
        (
            f"[rank1]: KeyError: 1\nE01 torch/distributed/elastic/api.py:9] failed\n{TRACEBACK}"
            "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n====\n" + "  time: 1\n" * 30,
            EXIT,
            "KeyError: 1",
        ),
        ("usage: t.py\nt.py: error: unknown --x\n", EXIT, "t.py: error: unknown --x"),
        ("KeyError: 1\n--- gpulease: next try ---\n10%\r\x1b[31mgave up\x1b[0m\r\n", EXIT, "gave up"),
        ("error rate 0.3\n", "was killed by SIGKILL (signal 9)", "was killed by SIGKILL (signal 9)"),
        ("KeyboardInterrupt\n", "was killed at its timeout", "was killed at its timeout"),
        ("", EXIT, EXIT),
    ],
)
def test_the_line_that_says_why(tmp_path, log, reason, cause):
    (tmp_path / "log").write_text(log)
    assert cause_of_failure(tmp_path / "log", reason) == cause


@pytest.mark.parametrize("after", [0, 32750, 32760, 32768, 200_000])
@pytest.mark.parametrize("filler", [b"x", b"\xff\r\n"])
def test_the_last_match_is_whole_wherever_it_lies(tmp_path, after, filler):
    (tmp_path / "log").write_bytes(b"loss 1\n" * 9000 + b"loss 2\rloss 12345.678\r\n" + (filler * after)[:after])
    patterns = {"loss": re.compile(r"^loss ([\d.]*)$", re.MULTILINE), "none": re.compile("y*")}
    assert last_matches(tmp_path / "log", patterns) == {"loss": "12345.678", "none": None}


def test_numbers_sort_as_numbers_and_what_is_none_comes_last_either_way():
    jobs = [job(id, values={"v": v}) for id, v in enumerate([None, "nan", "10", "text", "9%", "1e-3"])]
    sort_jobs(jobs, ["v"], ["v"])
    assert [each["values"]["v"] for each in jobs] == ["1e-3", "9%", "10", "text", "nan", None]
    sort_jobs(jobs, ["-v"], ["v"])
    assert [each["values"]["v"] for each in jobs] == ["10", "9%", "1e-3", "text", "nan", None]


def test_no_cell_of_the_csv_is_a_formula_and_no_column_hides_another():
    texts = ["=1+1", " @SUM(A1)", "-2+3", "a;=B1", "-1e-3", 'a,"b"\nc', "\x1b[2J"]
    written = io.StringIO()
    write_csv([job(1, params={"name": text, "v": "p"}, values={"v": text}) for text in texts], ["v"], written)
    rows = list(csv.DictReader(io.StringIO(written.getvalue())))
    assert [row["name"] for row in rows] == [row["v"] for row in rows]
    assert [row["v"] for row in rows[:6]] == ["'=1+1", "' @SUM(A1)", "'-2+3", "a;'=B1", "-1e-3", 'a,"b"\nc']
    assert "\x1b" not in written.getvalue()
    assert (rows[0]["job_name"], rows[0]["param_v"]) == ("", "p")
