"""What passes between a job's parent and engines of any version, and the log that the parent writes."""

import errno
import os

import pytest
from conftest import SUPPORT

from gpulease._host.child.log import LossyLog
from gpulease._host.parent.record import Order, read_order, read_record, to_line
from gpulease._model.lease import StopReason

STORED = (SUPPORT / "formats/try-1").read_bytes()


def read(tmp_path, data):
    (tmp_path / "record").write_bytes(data)
    return read_record(tmp_path / "record")


def test_version_1_is_read_and_written_whole(tmp_path):
    record = read(tmp_path, STORED + b"   ")
    assert (record.head.job, record.began.pid, record.ended.stop) == (7, 100, "TIMEOUT")
    assert b"".join(map(to_line, (record.head, record.began, record.ended))) == STORED
    assert to_line(Order("RAM", True)) == b'{"event": "order", "version": 1, "stop": "RAM", "at_once": true}\n'


def test_the_reasons_for_a_stop_keep_their_names():
    names = "CANCELLED GROUP_ENDED PREEMPTED GPU_FAULT WORKER_CLOSING QUEUE_STOPPED TIMEOUT RAM GPU_MEMORY OFF_LEASE"
    assert set(names.split()) <= StopReason.__members__.keys()


def test_what_a_later_version_adds_is_skipped(tmp_path):
    later = STORED.replace(b'"version": 1', b'"version": 1, "new": []') + b'{"event": "new"}\n'
    assert vars(read(tmp_path, later)) == vars(read(tmp_path, STORED))
    assert read_order(b'{"stop": "RAM", "new": 1}') == Order("RAM")


def test_a_line_that_is_cut_short_counts_for_nothing(tmp_path):
    ends = [n for n, byte in enumerate(STORED) if byte == ord("\n")]
    for length in range(len(STORED)):
        record = read(tmp_path, STORED[:length])
        found = [bool(record), bool(record and record.began), bool(record and record.ended)]
        assert found == [length >= end for end in ends]


@pytest.mark.parametrize(
    ("code", "middle"),
    [(errno.EIO, "2\n3\n"), (errno.EDQUOT, "\ngpulease: the log has lost 2 lines here: Disk quota exceeded.\n")],
)
def test_only_a_full_disk_costs_lines(tmp_path, monkeypatch, code, middle):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    log = LossyLog(str(tmp_path / "log"))
    log.write(b"1\n")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fail)
        log.write(b"2\n")
        log.write(b"3\n")
    log.write(b"4\n")
    log.close()
    assert (tmp_path / "log").read_text() == f"1\n{middle}4\n"
