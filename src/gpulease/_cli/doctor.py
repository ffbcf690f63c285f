"""`gpulease doctor`."""

import logging
import os
import socket
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from distributed import Client

from gpulease._dask.client.connect import connect
from gpulease._dask.deploy.local import LocalCluster
from gpulease._dask.deploy.slurm.allocation import StepCluster
from gpulease._dask.deploy.ssh.cluster import HostsCluster, NoHostError
from gpulease._dask.doctor.checks import PROBE_SECONDS, Finding, check_versions, check_workers
from gpulease._host.child.submitter import for_jobs, for_other_hosts
from gpulease._host.devices.discovery import discover
from gpulease._host.devices.slurm import JobNode, is_login_node, job_id
from gpulease._jobs.pools.flags import LOCAL_OPTIONS, check_pool_flags
from gpulease._jobs.pools.slurm import job_options, own_job
from gpulease._jobs.pools.ssh import cluster_options
from gpulease._model.errors import ClusterError, DriverError, GPULeaseWarning
from gpulease._model.settings import load_settings
from gpulease._model.text import plural
from gpulease._report.output import notify, print_json, say, show_warnings

Reports = dict[str, list[Finding]]  # By worker

_MARKS = {True: ("ok  ", "green"), False: ("FAIL", "bold red"), None: ("--  ", "")}


def run_doctor(flags: Mapping[str, Any], *, as_json: bool) -> int:
    if "cluster-file" not in flags:
        check_pool_flags(flags)
    show_warnings()
    warnings.filterwarnings("ignore", "(?s).*opened its GPU")  # The findings say why.
    notify("Checking. Each installed framework takes a few seconds to load.")
    reports = _examine(flags)
    problems = sum(finding.ok is False for findings in reports.values() for finding in findings)
    if as_json:
        workers = {name: [finding._asdict() for finding in findings] for name, findings in reports.items()}
        print_json({"ok": not problems, "workers": workers})
        return int(bool(problems))
    for name, findings in reports.items():
        say(name, "bold")
        for finding in findings:
            mark, style = _MARKS[finding.ok]
            say(f"  {mark} {finding.check}: {finding.text}", style)
            if finding.ok is False and finding.remedy:
                say(textwrap.indent(finding.remedy, " " * 7))
    say(f"Verdict: {plural(problems, 'problem')}." if problems else "Verdict: all is well.", "bold")
    return int(bool(problems))


def _examine(flags: Mapping[str, Any]) -> Reports:
    if cluster_file := flags.get("cluster-file"):
        with connect(cluster_file) as client:
            nobody = Finding("Workers", False, "none has joined", "Start one with `gpulease worker`, and read its log.")
            return check_workers(client) or {cluster_file: [nobody]}
    if "hosts" in flags:
        return _examine_hosts(flags)
    pool = {name: flags[name] for name in LOCAL_OPTIONS if name in flags}
    try:
        if "slurm" in flags:
            return _examine_new_job(flags)
        if not pool and not (job := own_job()).is_only_here:
            return _examine_allocation(job.nodes, flags.get("interface"))
    except ClusterError as error:
        return {"Slurm": [Finding("Job", False, str(error))]}
    try:
        return _examine_here(pool)
    except DriverError as error:
        return {socket.gethostname(): [Finding("Driver", False, str(error))]}


def _examine_here(pool: Mapping[str, Any]) -> Reports:
    if not (pool or job_id(os.environ) or discover(load_settings()).vendors) and is_login_node():
        text = "this is a login node, which needs no GPU and no driver. `gpulease doctor --slurm` tries a real job."
        return {socket.gethostname(): [Finding("Slurm", None, text), check_versions()]}
    with (
        LocalCluster(**pool, dashboard_address=None, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster) as client,
    ):
        return {socket.gethostname(): findings for findings in check_workers(client).values()}


def _examine_allocation(nodes: Sequence[JobNode], interface: str | None) -> Reports:
    with warnings.catch_warnings(action="ignore", category=GPULeaseWarning):  # They become findings.
        cluster = StepCluster(nodes, interface=interface, needs_folder=True, silence_logs=logging.CRITICAL)
    with cluster, Client(cluster) as client:
        left_out = {name: [Finding("Worker", False, problem)] for name, problem in cluster.problems.items()}
        return check_workers(client) | left_out


def _examine_hosts(flags: Mapping[str, Any]) -> Reports:
    problems: dict[str, str] = {}
    reports: Reports = {}
    options = cluster_options(flags, needs_folder=True)
    options |= {"needs_own_ports": True, "waits_for_all": True}
    caller = {"environ": for_other_hosts(for_jobs(os.environ))}
    try:
        with HostsCluster(**options, caller=caller, on_problems=len) as cluster, Client(cluster) as client:
            problems = cluster.problems
            reports = check_workers(client)
    except NoHostError as error:
        problems = error.problems
    return reports | {name: [Finding("Host", False, problem.partition(": ")[2])] for name, problem in problems.items()}


def _examine_new_job(flags: Mapping[str, Any]) -> Reports:
    from gpulease._dask.deploy.slurm.cluster import SLURMCluster

    with SLURMCluster(**job_options(flags)) as cluster, Client(cluster) as client:
        notify("Submitting a job, and waiting for it to start. Ctrl-C cancels it.")
        cluster.scale(1)
        cluster.wait_for_workers(1)
        assert cluster.broker.planned
        return check_workers(client, cluster.broker.planned.lifetime_ms / 2000 or PROBE_SECONDS)
