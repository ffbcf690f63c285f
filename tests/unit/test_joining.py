"""Cluster files, versions and required frameworks."""

import json

import distributed
import pytest

import gpulease
from gpulease._dask.doctor.checks import judge
from gpulease._dask.private import handshake


@pytest.mark.parametrize(
    ("theirs", "accepted"),
    [
        ({"python": "3.12.4", "gpulease": "0.1.9", "distributed": "2026.1.2"}, True),
        ({"python": "3.11.1"}, False),
        ({"protocol": "0"}, False),
        ({"distributed": "2025.1.0"}, False),
    ],
)
def test_which_versions_agree(theirs, accepted):
    ours = handshake.identity() | {"python": "3.12.1", "distributed": "2026.1.0"}
    problem = handshake.incompatibility("worker", ours | theirs, ours)
    assert (
        not problem if accepted else all(value in problem and ours[name] in problem for name, value in theirs.items())
    )


def test_a_version_1_cluster_file_opens_and_bad_ones_are_named(tmp_path):
    security, path = distributed.Security.temporary(), tmp_path / "file"
    stored = {"format": "gpulease-cluster", "version": 1, "address": "tls://127.0.0.1:1"}
    stored |= {
        "authority": security.tls_ca_file,
        "certificate": security.tls_worker_cert,
        "key": security.tls_worker_key,
    }
    cases = {
        "no scheduler answers at tls://127.0.0.1:1": "\ufeff" + json.dumps(stored),
        "format version 2": json.dumps(stored | {"version": 2}),
        "is damaged": json.dumps(stored | {"key": "x\ny"}),
        "not a cluster file": "[]",
    }
    for message, text in cases.items():
        path.write_text(text)
        with pytest.raises(gpulease.GPULeaseError, match=message):
            gpulease.connect(path)


def test_a_gpu_build_is_judged_by_what_it_finds():
    report = {"installed": True, "gpu_build": True, "gpus": 0, "version": "2.22", "error": ""}
    log = "Could not load dynamic library 'libcudart.so.12'; dlerror: libcudart.so.12: cannot open shared object file"
    assert judge("tensorflow", "python", 1, 0, json.dumps(report), log).text == "TensorFlow cannot load libcudart.so.12"
    assert judge("tensorflow", "python", 1, 0, json.dumps(report | {"gpus": 1}), "").ok
