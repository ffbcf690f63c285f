"""`gpulease doctor`."""

import logging
import socket
import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distributed import Client

from gpulease._cli.output import notify, print_json, say, show_warnings
from gpulease._client.connect import connect
from gpulease._deploy.local import LocalCluster
from gpulease._doctor.checks import check_workers
from gpulease._doctor.frameworks import Finding
from gpulease._model.errors import DriverError
from gpulease._model.units import plural

_MARKS = {True: ("ok  ", "green"), False: ("FAIL", "bold red"), None: ("--  ", "")}


def run_doctor(pool: Mapping[str, Any], cluster_file: Path | None, *, as_json: bool) -> int:
    show_warnings()
    warnings.filterwarnings("ignore", "(?s).*opened its GPU")  # The findings say why.
    notify("Checking. Each installed framework takes a few seconds to load.")
    reports = _examine(pool, cluster_file)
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


def _examine(pool: Mapping[str, Any], cluster_file: Path | None) -> dict[str, list[Finding]]:
    if cluster_file:
        with connect(cluster_file) as client:
            nobody = Finding("Workers", False, "none has joined", "Start one with `gpulease worker`, and read its log.")
            return check_workers(client) or {str(cluster_file): [nobody]}
    try:
        cluster = LocalCluster(**pool, dashboard_address=None, silence_logs=logging.CRITICAL)
    except DriverError as error:
        return {socket.gethostname(): [Finding("Driver", False, str(error))]}
    with cluster, Client(cluster) as client:
        return {socket.gethostname(): findings for findings in check_workers(client).values()}
