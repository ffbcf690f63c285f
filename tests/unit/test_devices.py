"""Discovery, judged by what the stand-in CUDA shows a process."""

import json
import os
import subprocess
import sys

import pytest
from conftest import ROOT, SUPPORT
from standin import GB

import gpulease
from gpulease._host.devices.discovery import discover, open_probes
from gpulease._host.devices.inventory import mask_for
from gpulease._host.turns.locks import HostLocks
from gpulease._model.settings import Settings


def found(mask=None, settings=None, env=(), **options):
    environ = os.environ | dict(env) | ({} if mask is None else {"CUDA_VISIBLE_DEVICES": mask})
    return discover(settings or Settings(), environ=environ, **options)


def indices(inventory):
    return [gpu.index for gpu in inventory.gpus]


def cuda_sees(env):
    output = subprocess.check_output([sys.executable, ROOT / "tests/support/work.py", "0"], env=os.environ | env)
    return [int(number) for number in output.split()]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("4,5,6", [4, 5, 6]),
        ("6,1", [6, 1]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,2,-1,1", [0, 2]),
        ("0,9,1", [0]),
        ("0,0", []),
        (" 1, 3 ", [1, 3]),
        ("1gpu2,3", [1, 3]),
        ("1,", [1]),
        ("{3},{1}", [3, 1]),
        ("{2:.16}", [2]),
        ("GPU-", []),
        ("0,{1},2", [0]),
        ("{1},2", [1]),
        ("-0", [0]),
        ("{1}x", [1]),
        ("{1} ", [1]),
        (" {1}", []),
    ],
)
def test_the_mask_is_read_as_cuda_reads_it(driver, mask, expected):
    mask = mask.format(*driver.add(8).uuids)
    assert indices(found(mask)) == cuda_sees({"CUDA_VISIBLE_DEVICES": mask}) == expected


def test_masks_show_what_they_did_on_a_real_driver(driver):
    (uuid,) = driver.add(1).uuids
    answers = json.loads((SUPPORT / "standin/real_answers.json").read_text())
    counts = {name[6:-1]: answer[2] for name, answer in answers.items() if name.startswith("mask '")}
    spellings = uuid, uuid.upper(), uuid.removeprefix("GPU-")
    assert len(counts) > 20
    assert {mask: len(found(mask.format(*spellings)).gpus) for mask in counts} == counts


def test_an_inherited_mask_counts_fastest_first_and_ours_in_bus_order(driver):
    driver.add(name="T4", speed=1).add(name="H100", speed=9)
    inventory = found("0")
    assert [gpu.model for gpu in inventory.gpus] == ["H100"]
    assert cuda_sees(mask_for(inventory, inventory.gpus)) == [1]
    assert indices(found("0", env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})) == [0]


@pytest.mark.parametrize(("code", "reason"), [(4, "no permission"), (15, "does not answer")])
def test_a_card_that_cannot_be_used_is_left_out_and_does_not_shift_the_others(driver, code, reason):
    driver.add(3).fail("nvmlDeviceGetHandleByIndex_v2", code, gpu=0)
    inventory = found()
    assert indices(inventory) == [1, 2]
    assert reason in inventory.left_out[0].reason
    assert [cuda_sees(mask_for(inventory, [gpu])) for gpu in inventory.gpus] == [[1], [2]]


def test_mps_gets_uuids(driver, tmp_path):
    (tmp_path / "control").touch()
    driver.add(2)
    inventory = found(env={"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)})
    assert mask_for(inventory, inventory.gpus[1:])["CUDA_VISIBLE_DEVICES"] == driver.uuids[1]


def test_narrowing(driver):
    driver.add(8)
    assert indices(found("4,5,6", gpus=2)) == [4, 5]
    assert indices(found("4,5,6", devices=[6, driver.uuids[4]])) == [6, 4]
    assert indices(found(gpus=0)) == []
    with pytest.raises(gpulease.UnsatisfiableRequestError, match=r"4 GPUs asked.*only 3.*CUDA_VISIBLE_DEVICES='4,5,6'"):
        found("4,5,6", gpus=4)
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="GPU 0 asked"):
        found("4,5,6", devices=[0])
    with pytest.raises(ValueError, match="use devices="):
        found(gpus=[0, 1])
    with pytest.raises(ValueError, match="is a list"):
        found(devices=2)


@pytest.mark.parametrize(
    ("function", "code"), [("nvmlInitWithFlags", 18), ("nvmlInitWithFlags", 999), ("nvmlDeviceGetCount_v2", 999)]
)
def test_a_broken_driver_never_passes_as_zero_gpus(driver, cli, function, code):
    driver.add(2).fail(function, code)
    with pytest.raises(gpulease.DriverError, match="installed but broken"):
        gpulease.LocalCluster()
    done = cli.here("devices", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "broken" in done.stderr
    assert indices(found(gpus=0)) == indices(found("")) == []


def test_an_unloaded_driver_is_broken_only_where_there_is_a_card(driver, tmp_path):
    driver.fail("nvmlInitWithFlags", 9)
    settings = Settings(system_root=str(tmp_path))
    assert found(settings=settings).note == "No NVIDIA driver is loaded."
    card = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    with pytest.raises(gpulease.DriverError, match="Driver Not Loaded"):
        found(settings=settings)


def test_no_driver(driver, cli):
    driver.fail("nvmlInitWithFlags", 12)
    done = cli.here("devices")
    assert done.returncode == 0
    assert "No NVIDIA driver is installed" in done.stdout


def test_mig_instances_are_devices_and_their_card_is_not(driver):
    driver.add(2).add(3, "A100 MIG 1g.5gb", 5 * GB, parent=0).add(1, "A100 MIG 3g.20gb", 20 * GB, parent=0)
    inventory = found()
    assert [(gpu.index, gpu.memory // GB) for gpu in inventory.gpus] == [(0, 5), (2, 5), (3, 5), (4, 20), (1, 40)]
    assert [cuda_sees(mask_for(inventory, [gpu])) for gpu in inventory.gpus] == [[2], [3], [4], [5], [1]]
    assert indices(found(driver.uuids[5])) == indices(found(f"MIG-{driver.uuids[0]}/5/0")) == [4]
    (probe,) = open_probes(inventory.gpus, Settings())
    probe.read()  # It listens from now on.
    driver.xid(3, 95)
    assert [uuid for uuid, reading in probe.read().items() if reading.fault] == [driver.uuids[3]]


def test_simulated_gpus():
    gpus = found(simulate="2xA100:80GB, 1 x RTX 4090:24GiB,T4:16GB").gpus
    assert [(gpu.index, gpu.model, gpu.memory) for gpu in gpus] == [
        (0, "A100", 80 * GB),
        (1, "A100", 80 * GB),
        (2, "RTX 4090", 24 << 30),
        (3, "T4", 16 * GB),
    ]
    assert len(found(simulate=4).gpus) == len(found(simulate="4").gpus) == 4
    assert found(simulate=1).gpus[0].uuid != found(simulate=1).gpus[0].uuid


@pytest.mark.parametrize("spec", ["", "four", -1, True, 2.5, "2.5", "2x", "2xA100:80", "99999999", "2xA100:80GB,"])
def test_bad_simulations_are_refused(spec):
    with pytest.raises(ValueError, match="simulate"):
        found(simulate=spec)


def test_the_devices_command(driver, cli):
    driver.add(3, name="[bold]A100\x1b[2J")
    env = {"CUDA_VISIBLE_DEVICES": "2,0"}
    listed = json.loads(cli.here("devices", "--json", env=env).stdout)
    assert [(gpu["index"], gpu["uuid"], gpu["memory"]) for gpu in listed] == [
        (n, driver.uuids[n], 40 * GB) for n in (2, 0)
    ]
    text = cli.here("devices", env=env).stdout
    assert r"Left out: GPU 1 ([bold]A100\x1b[2J): hidden by CUDA_VISIBLE_DEVICES='2,0'" in text
    assert "\x1b" not in text
    assert cli.here("devices", "--simulate", "2").stdout.count("(simulated)") == 2


def test_the_locks_hold_between_users():
    ours, name = HostLocks("/dev/full", "ours"), f"GPU-{os.getpid()}"
    assert ours.claim(name)
    if not (child := os.fork()):
        os.setuid(65534 if os.getuid() == 0 else os.getuid())
        theirs = HostLocks("/dev/full", "theirs")
        os._exit(10 + theirs.claim(name) + 2 * theirs.claim(f"{name}-other"))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 12
    ours.close()
