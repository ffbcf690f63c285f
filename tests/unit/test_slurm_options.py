"""A user's own options for sbatch, and the files of a scheduler that may restart."""

import shlex

import pytest
from distributed import Security

from gpulease import InputError
from gpulease._dask.client.connect import ClusterFile, left_behind
from gpulease._dask.deploy.slurm.cluster import plan_job
from gpulease._dask.deploy.slurm.directives import as_arguments, as_directive, read_directives
from gpulease._host.out_of_service import GpuStore
from gpulease._model.gpu import OutOfService
from gpulease._model.settings import Settings


@pytest.mark.parametrize(
    ("own", "gpus", "count", "ours", "without_gres"),
    [
        (["--qos=long", "-C a100"], 1, 1, ["--gres=gpu:1"], ["--exclusive"]),
        (["--gres=lscratch:50", "--gres nvme:1"], 2, 2, ["--gres=gpu:2,lscratch:50,nvme:1"], None),
        (["--gres=gpu:a100:2,lscratch:5"], 2, 2, ["--gres=gpu:a100:2,lscratch:5"], None),
        (["--gpus-per-node=a100:4"], 1, 4, [], []),
        (["-G2", "--gpu-bind=closest", "-N 1"], 2, 2, [], []),
        (["--gres=none"], 4, 4, ["--gres=none"], None),
        ([], 0, 0, [], []),
    ],
)
def test_our_request_goes_together_with_the_users(own, gpus, count, ours, without_gres):
    job = read_directives(own, gpus, None)
    assert (job.gpus, job.directives(site_has_gres=True)) == (count, ours)
    assert without_gres is None or job.directives(site_has_gres=False) == without_gres


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ("--gpus-per-node=4", "Give one count"),
        ("--gres=gpu:4", "with gpus="),
        ("--nodes=2", "one worker on one node"),
        ("--array=1-5", "one worker on one node"),
        ("--comment='a", "cannot be read"),
        ("--quiet", "no job can be followed"),
        ("--time", "expected one argument"),
        ("qos=long", "not an option"),
        ("--qos=a\nrm x", "not an option"),
    ],
)
def test_refusals(own, message):
    with pytest.raises(InputError, match=message):
        read_directives([own if "'" in own else as_directive(own)], 2, None)


def test_a_value_stays_one_word_and_options_stay_apart():
    assert shlex.split(as_directive('--comment=a "b" \\ #c')) == ['--comment=a "b" \\ #c']
    assert shlex.split(as_directive("--qos=long --mem=2G")) == ["--qos=long", "--mem=2G"]


def test_the_users_own_time_limit_counts_and_must_leave_time_for_tasks():
    options = {"walltime": "10", "job_extra_directives": ["-t 2:00:00"]}
    assert plan_job(options, Settings())[0].lifetime_ms == (7200 - 25) * 1000
    with pytest.raises(InputError, match="Raise --time"):
        plan_job({"walltime": "1"}, Settings(grace=60))


@pytest.mark.parametrize(
    ("options", "variables", "gpus", "minutes", "directives"),
    [
        ({}, {"TIMELIMIT": "7", "GPUS_PER_NODE": "a100:2"}, 2, 7, []),
        ({}, {"GRES": "gpu:a100:3"}, 3, 30, ["--gres=gpu:a100:3"]),
        (
            {"gpus": 1, "walltime": "9"},
            {"TIMELIMIT": "7", "GPUS": "4", "GRES": "gpu,x:1"},
            1,
            9,
            ["--gres=gpu:1,x:1"],
        ),
        ({"job_extra_directives": ["-G 2", "-t 9"]}, {"TIMELIMIT": "UNLIMITED", "GRES": "gpu:4"}, 2, 9, []),
    ],
)
def test_sbatchs_variables_count_where_no_option_does(monkeypatch, options, variables, gpus, minutes, directives):
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    planned, job = plan_job(options, Settings())
    assert (planned.gpus, planned.lifetime_ms) == (gpus, (60 * minutes - 25) * 1000)
    assert job.directives(site_has_gres=True) == directives


def test_no_word_of_a_directive_can_be_taken_for_the_script():
    assert as_arguments(["-p gpu", "--exclusive job.sh # why"]) == ["-pgpu", "--exclusive=job.sh"]
    with pytest.raises(InputError, match=r"'job\.sh' is not an option"):
        as_arguments(["--qos=long job.sh"])


def test_what_is_out_of_service_is_stored_whole_or_refused(tmp_path):
    store, gpus = GpuStore(tmp_path / "c.json"), {"GPU-1": OutOfService(True, "Xid 79")}
    store.save(gpus)
    assert GpuStore(tmp_path / "c.json").gpus == gpus
    whole = store.path.read_text()
    for text, message in ((whole[:30], "damaged"), (whole.replace('"version": 1', '"version": 2'), "Upgrade")):
        store.path.write_text(text)
        with pytest.raises(InputError, match=message):
            GpuStore(tmp_path / "c.json")
    store.save({})
    assert list(tmp_path.iterdir()) == []


def test_credentials_that_others_could_read_are_not_used_again(tmp_path):
    earlier, path = ClusterFile.of("tls://127.0.0.1:1", Security.temporary()), tmp_path / "c.json"
    earlier.write(path)
    assert left_behind(path) == earlier
    path.chmod(0o640)
    assert left_behind(path) is None
