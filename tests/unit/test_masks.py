"""Translating a job's own mask into its lease."""

import itertools
import json
import os
import subprocess
import sys

import pytest

from gpulease._host.child.site.gpulease_hook import translate
from gpulease._host.supervisor.hook import Mailbox, with_hook
from gpulease._model.lease import in_mask_order
from gpulease._model.settings import Settings


@pytest.mark.parametrize(
    ("wanted", "leased", "kept"),
    [
        ("0", "3", "3"),
        ("7", "3", "3"),
        ("0,1", "2,1", "2,1"),
        ("1", "2,1", "1"),
        ("2", "2,1", "2"),
        ("5", "2,1", "1"),
        ("4,6", "2,1", "2,1"),
        ("0,2", "2,3", "3,2"),
        ("0, 1, 2, 3,", "5", "5"),
        ("1", "GPU-a,GPU-b", "GPU-b"),
        ("GPU-other", "3", "3"),
        ("all", "2,1", "2,1"),
        ("0", "", ""),
        ("0", "-1", "-1"),
        ("", "3", ""),
        ("-1", "3", "-1"),
    ],
)
def test_translation(wanted, leased, kept):
    assert translate(wanted, leased) == kept


def test_a_number_means_the_same_gpu_whether_it_counts_in_the_host_or_in_the_lease():
    for size in range(1, 9):
        for gpus in itertools.combinations(range(8), size):
            ordered = in_mask_order(gpus, int)
            mask = ",".join(map(str, ordered))
            assert sorted(ordered) == list(gpus)
            assert [int(translate(str(place), mask)) for place in range(size)] == ordered
            assert [int(translate(str(gpu), mask)) for gpu in gpus] == list(gpus)


@pytest.fixture
def mailbox():
    made = Mailbox()
    yield made
    made.close()


def python(mailbox, code, settings=Settings(), **changes):  # noqa: B008
    """What it prints under the lease 2,1."""
    lease = {"CUDA_VISIBLE_DEVICES": "2,1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    lease["GPULEASE_LEASE"] = json.dumps({"id": 7, "gpus": [{"uuid": "GPU-aa11"}]})
    env = os.environ | with_hook(lease, changes.pop("users", {}), settings, mailbox.address) | changes
    env = {name: value for name, value in env.items() if value is not None}
    done = subprocess.run([sys.executable, "-c", f"import os; {code}"], env=env, capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout.strip()


SHOW = "os.system('echo ${CUDA_VISIBLE_DEVICES-unset} $CUDA_DEVICE_ORDER')"


@pytest.mark.parametrize(
    ("code", "seen"),
    [
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'", "2"),
        ("os.environ.update(CUDA_VISIBLE_DEVICES='0')", "2"),
        ("os.environb[b'CUDA_VISIBLE_DEVICES'] = b'0'", "2"),
        ("os.putenv('CUDA_VISIBLE_DEVICES', '0')", "2"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = 'GPU-aa'", "GPU-aa"),
        ("os.environ['CUDA_DEVICE_ORDER'] = 'FASTEST_FIRST'", "2,1"),
        ("del os.environ['CUDA_VISIBLE_DEVICES']", "unset"),
    ],
)
def test_each_way_to_set_a_mask(mailbox, code, seen):
    assert python(mailbox, f"{code}; {SHOW}") == f"{seen} PCI_BUS_ID"


@pytest.mark.parametrize(("inherited", "seen"), [("0", "2"), (None, "2,1"), ("", "")])
def test_the_mask_that_a_python_starts_with(mailbox, inherited, seen):
    assert python(mailbox, SHOW, CUDA_VISIBLE_DEVICES=inherited) == f"{seen} PCI_BUS_ID".strip()


def test_the_hook_runs_where_a_job_has_replaced_pythonpath(mailbox):
    assert python(mailbox, SHOW, CUDA_VISIBLE_DEVICES="0", PYTHONPATH=".") == "2 PCI_BUS_ID"


def test_the_users_own_sitecustomize_still_runs(mailbox, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    code = "import sitecustomize; print(sitecustomize.mark)"
    assert python(mailbox, code, users={"PYTHONPATH": str(tmp_path)}) == "theirs"


def test_keep_on_lease_can_be_turned_off(mailbox):
    assert python(mailbox, SHOW, Settings(keep_on_lease=False), CUDA_VISIBLE_DEVICES="0") == "0 PCI_BUS_ID"


def test_a_lease_is_told_once_and_only_with_the_password(mailbox):
    python(mailbox, "", CUDA_VISIBLE_DEVICES="5", GPULEASE_MAILBOX=mailbox.address.split()[0] + " guess")
    python(mailbox, "", CUDA_VISIBLE_DEVICES="2")
    for _ in range(2):
        python(mailbox, "", CUDA_VISIBLE_DEVICES="0")
    assert list(mailbox.take()) == [(7, "set CUDA_VISIBLE_DEVICES=0, which was translated into its lease.")]


@pytest.mark.parametrize(
    "start",
    [
        "import subprocess; subprocess.run(words, env=own)",
        "os.spawnve(os.P_WAIT, words[0], words, own)",
        "os.execvpe(words[0], words, own)",
    ],
)
@pytest.mark.parametrize(
    ("own", "words", "seen"),
    [
        ({}, ["/bin/sh", "-c", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"], "2,1 PCI_BUS_ID"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, ["/bin/sh", "-c", "echo $CUDA_VISIBLE_DEVICES"], "2"),
        ({"CUDA_VISIBLE_DEVICES": ""}, ["/bin/sh", "-c", "echo $CUDA_VISIBLE_DEVICES"], ""),
        ({}, [sys.executable, "-c", f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; {SHOW}"], "2 PCI_BUS_ID"),
    ],
)
def test_a_child_with_an_environment_of_its_own_stays_on_the_lease(mailbox, start, own, words, seen):
    assert python(mailbox, f"own = {own}; words = {words}; {start}") == seen
