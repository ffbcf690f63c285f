"""Status, explanations, the dashboard and reports."""

import getpass
import json
import os
import re
import shutil
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import dask
import pytest
import work
from playwright.sync_api import expect, sync_playwright
from standin import CONTEXT, GB
from work import wait_for

import gpulease
from gpulease import command, task
from gpulease._jobs.run.report import report_data
from gpulease._jobs.store.journal import Journal
from gpulease._model.events import Try

NASTY = "</script><img src=x onerror=alert(1)>[bold]\x1b[2J"
SHOWN = NASTY.replace("\x1b", "\\x1b")


@contextmanager
def opened(url, screenshot):
    """A page in headless Chromium, which must log no error and ask no other server for anything."""
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        page, problems = browser.new_page(viewport={"width": 1200, "height": 500}), []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.goto(url)
        yield page
        page.screenshot(path=screenshot, full_page=True)
        assert problems == [] and page.locator("img").count() == 0


def painted_lanes(page):
    script = (
        "all => all.filter(c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)).length"
    )
    return page.locator("canvas").evaluate_all(script)


@pytest.mark.slow
def test_looking_at_and_steering_a_run(driver, pool, cli, gate, outsider, tmp_path):
    driver.add(4, memory=80 * GB).set(0, utilisation=73)
    other = outsider(3, 30)
    hold = f"{work.COMMAND} 4.7 {gate.folder}"
    file = cli.file(f": '{NASTY}'; {hold}", hold, hold, "echo last words; exit 3", "#gpulease --pin 3", "sleep 1")
    run = cli.start("run", file)
    gate.expect_count(3)

    def status():
        return json.loads(cli.here("status", "--json").stdout)

    gpus = wait_for(lambda: (now := status()["gpus"]) and all(gpu["used"] == 5 * GB for gpu in now[:3]) and now)
    assert (gpus[0]["leased"], gpus[0]["used"], gpus[0]["utilisation"]) == (80 * GB, 5 * GB, 73)
    assert (gpus[3]["health"], gpus[3]["outside_memory"], gpus[3]["holders"]) == (
        "in outside use",
        30 * GB + CONTEXT,
        [],
    )
    text = cli("status", "gpulease-runs/jobs-1", env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text and "[bold]" in text
    assert "4 GPUs on 1 worker: 3 running, 2 waiting" in text and "its turn" in text

    explanation = cli.here("explain", "6").stdout.splitlines()
    assert explanation[0].startswith("It has waited") and "in use by processes outside" in explanation[0]
    assert f"{os.uname()[1]} offers: 4 x NVIDIA A100, 80 GB" in explanation
    assert f"It is running on {os.uname()[1]}:0.\nTask: : '{SHOWN}'" in cli.here("explain", "1").stdout
    assert cli.here("explain", "1").stdout.endswith(f" leased {os.uname()[1]}:0\n")
    assert "knows no line 5" in cli.here("explain", "5").stderr

    with opened(status()["dashboard"], tmp_path / "dashboard-4.png") as page:
        expect(page.locator("main")).to_contain_text("in use by processes outside")
        expect(page.locator("#gpus tr").nth(1)).to_contain_text("5 GB used, 80 GB leased")
        assert painted_lanes(page) == 3
        page.locator("canvas").first.hover()
        expect(page.locator("#tip")).to_contain_text(SHOWN)
        assert "is drained" in cli("drain", "3").stdout
        other.kill()
        gate.open()
        expect(page.locator("main")).to_contain_text("drained, until `gpulease undrain`")
        expect(page.locator("main")).to_contain_text("last words")
    assert "no GPU 9" in cli.here("drain", "0,9").stderr and status()["gpus"][0]["health"] == "ok"
    watch = cli.start("status", "--watch", "--json")
    assert json.loads(watch.stdout.readline())["waiting"] == 1
    cli.here("undrain", driver.uuids[3])
    summary, progress = run.communicate()
    assert watch.wait() == 0
    advice = "1 task never opened its GPU, such as: job 5 line 6: sleep 1"
    assert advice in summary and "would fit" not in summary
    assert "Warning: The task sleep 1 never opened its GPU" in progress
    assert "You have no run going on" in cli.here("status").stdout
    assert "It exited with status 3" in cli.here("explain", "4", "--run-dir", "gpulease-runs/jobs-1").stdout

    with opened(
        (tmp_path / cli.here("report", "gpulease-runs/jobs-1").stdout.strip()).as_uri(), tmp_path / "report-4.png"
    ) as page:
        expect(page.locator("#summary")).to_contain_text("4 succeeded, 1 failed")
        expect(page.locator("main")).to_contain_text(advice)
        expect(page.locator("pre")).to_have_text("It exited with status 3\nlast words")
        assert painted_lanes(page) == 4


@pytest.mark.oldest
@pytest.mark.slow
def test_from_python_with_64_gpus(start, gate, tmp_path):
    with dask.config.set({"gpulease.history": 80}):
        client = start(simulate="32xA100:80GB,32xT4:16GB", dashboard_address="127.0.0.1:0")
    client.gather([client.submit(command(f"sleep 0.{n % 7 + 2}", gpus=[1, 2, 0.5][n % 3])) for n in range(90)])
    assert client.submit(task(lambda: {}[NASTY]), key=f"{NASTY}-1").exception()
    talk = task(lambda: (print(f"{NASTY}\n\r1%\r\x1b[32m2%", end="", flush=True), gate.hold("a")), gpus=64)
    futures = [client.submit(talk, key=NASTY), client.submit(task(abs), 1)]
    gate.expect("a")
    status = wait_for(lambda: (now := gpulease.status(client))["waiting"] and now)
    assert [(group["count"], group["reason"]) for group in status["queue"]] == [(1, "its turn")]
    assert status["gpus"][63]["holders"][0]["key"] == NASTY and status["succeeded"] == 90
    assert "<img" not in status._repr_html_() and "&lt;img" in status._repr_html_()

    base = status["dashboard"].removesuffix("gpus")
    assert '<a href="gpus">' in urllib.request.urlopen(f"{base}status").read().decode()
    metrics = urllib.request.urlopen(f"{base}metrics").read().decode()
    assert f'gpulease_tasks{{scheduler="{status["scheduler"]}",state="waiting"}} 1.0' in metrics
    assert metrics.count("gpulease_gpu_leased_ratio{") >= 64 and "dask_scheduler_tasks" in metrics
    for url, name in (
        (status["dashboard"], "dashboard"),
        (gpulease.report(client, tmp_path / "r.html").as_uri(), "report"),
    ):
        with opened(url, tmp_path / f"{name}-64.png") as page:
            expect(page.locator("#summary")).to_contain_text("79 succeeded, 1 failed")  # The history is bounded.
            expect(page.locator("b").last).to_have_text(f"{SHOWN}-1")
            if name == "dashboard":
                expect(page.locator("pre").first).to_contain_text(re.compile("<img.*\n2%$", re.DOTALL))
            assert painted_lanes(page) == 64
    gate.open()
    client.gather(futures)


@pytest.mark.slow
def test_models_their_loads_and_equal_failures_are_shown(start_here, tmp_path):
    @gpulease.resident
    class Model:
        def __init__(self, name):
            work.time.sleep(0.1)

        def __call__(self, number):
            return 1 / number

    client = start_here(simulate=1)
    assert all(future.exception() for future in client.map(Model(NASTY[:30]), [0] * 7, pure=False))
    status = gpulease.status(client)
    assert "loaded, idle" in status._repr_html_() and "<img" not in status._repr_html_()
    report = gpulease.report(client, tmp_path / "r.html").as_uri()
    for url in (status["dashboard"], report):
        with opened(url, tmp_path / f"models-{url == report}.png") as page:
            expect(page.locator("#summary")).to_contain_text("% loading")
            expect(page.locator("b")).to_contain_text("7 times, such as Model-")
            expect(page.locator("table", has_text="Time loading")).to_contain_text(f"Model('{NASTY[:30]}')")


def test_equal_failures_of_a_run_are_shown_once(cli, tmp_path):
    file = cli.file(*(f"echo no data; exit 3  # {n}" for n in range(4)), "echo other; exit 3")
    done = cli("run", file, "--simulate", 1, "--run-dir", "out")
    assert done.stdout.count("| no data") == 1 and "3 more lines failed in the same way: 2, 3, 4" in done.stdout
    assert "| other" in done.stdout and sorted(row[2] for row in report_data(tmp_path / "out")["failures"]) == [1, 4]


def test_the_report_of_100_000_tasks_opens(cli, tmp_path):
    gpus = [
        {"index": n, "uuid": str(n), "model": "A100", "memory": GB, "host": "h", "simulated": False} for n in range(8)
    ]
    tries = (Try(f"train {n}", [str(n % 8)], 0, n // 8, n // 8 + 0.9, "succeeded") for n in range(100_000))
    journal = Journal(tmp_path / "journal")
    journal.append([{"event": "started", "file": "big"}, *({"event": "gpu", "gpu": gpu} for gpu in gpus)])
    journal.append({"event": "tried", **each.to_record()} for each in tries)
    journal.close()
    cli.here("report", ".")
    with opened((tmp_path / "report.html").as_uri(), tmp_path / "big.png") as page:
        expect(page.locator("#summary")).to_contain_text("GPUs busy 90% of the time")
        assert painted_lanes(page) == 8


@pytest.mark.slow
def test_explain_knows_continued_lines_and_keeps_to_its_own_run(cli, gate, tmp_path):
    file = ("--cluster-file", "cluster.json")
    cli.serve("scheduler", *file, "--host", "127.0.0.1", "--with-worker", "--simulate", 2, until="On each machine")
    for name in ("mine", "theirs"):
        (tmp_path / name).write_text(f"touch {gate.folder}/at-{name} &&\nsleep 600\n")
        cli.start("run", name, *file, "--run-dir", f"{name}-run")
    gate.expect("mine", "theirs")
    for line in (1, 2):
        text = cli.here("explain", line, "--run-dir", "mine-run").stdout
        assert "It is running" in text and "at-mine" in text and "at-theirs" not in text


@pytest.mark.slow
def test_the_pages_name_jobs_and_show_a_sweeps_parameters(queue, tmp_path):
    queue("queue", "start", "--simulate", 2)
    queue("queue", "limit", 1)
    queue("submit", "--param", "tag=<b>x</b>,y", "--", "sh", "-c", "test {tag} = y")
    queue("submit", "--name", "long", "--param", "n=1,2", "--", "sleep", "100{n}")
    wait_for(lambda: queue.states()[3] == "running")
    with opened(json.loads(queue("status", "--json").stdout)["dashboard"], tmp_path / "live.png") as page:
        busy, free = (page.locator("#gpus tr").nth(row) for row in (1, 2))
        expect(busy).to_contain_text("16 GB leased-job 3 long n=1: sleep 1001")
        expect(free).to_contain_text("none leased-free")
        expect(page.locator("table", has_text="Waiting for")).to_contain_text("first job 4 long n=2")
        expect(page.locator("nav")).to_be_hidden()
    with opened(Path(queue("report").stdout.strip()).as_uri(), tmp_path / "sweep.png") as page:
        rows = page.locator("table", has_text="State").locator("tr")
        expect(rows.nth(0)).to_have_text("JobtagnStateTimeCode")
        expect(rows.nth(1)).to_contain_text("1<b>x</b>failed")
        expect(page.locator("b")).to_contain_text("Job 1 tag=<b>x</b>: sh -c")


def test_status_names_outsiders_and_holders_that_leave_their_gpu_unused(cli, driver, gate, outsider):
    driver.add(2)
    stranger = outsider(0, 20)
    soon = {"DASK_GPULEASE__UNUSED_AFTER": "0.5s"}
    run = cli.start("run", cli.file(f"{work.COMMAND} 1 {gate.folder} mine"), "--run-dir", "out", env=soon)
    gate.expect("mine")

    def gpus(*place):
        return json.loads(cli("status", "--json", *place).stdout)["gpus"]

    wait_for(lambda: gpus("out")[1]["unused_seconds"] and gpus()[1]["unused_seconds"])  # Its owner's view, and anyone's
    for seen in (gpus("out"), gpus()):
        assert [gpu["outsiders"] for gpu in seen] == [[{"user": getpass.getuser(), "pid": stranger.pid}], []]
    shown = cli("status", "--run-dir", "out", env={"COLUMNS": "200"}).stdout
    assert f"{getpass.getuser()}, pid {stranger.pid}" in shown
    assert "job 1 line 1: " in shown
    assert "unused for" in shown
    gate.open()
    assert "left its GPU unused for over 0.5 s" in " ".join(run.communicate()[0].split())
    assert report_data(cli.folder / "out")["outsiders"] == [
        f"GPU {os.uname().nodename}:0: {getpass.getuser()}, pid {stranger.pid}"
    ]
