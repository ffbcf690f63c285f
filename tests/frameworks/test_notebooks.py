"""In a real notebook kernel."""

import os
import re
import uuid
from types import SimpleNamespace

import project_maker
import pytest
import work
from conftest import TESTS
from jupyter_client.manager import KernelManager
from work import is_alive, wait_for

IMPORTS = "import gpulease, distributed, work; gate = work.Gate('gate'); hold = gpulease.task(work.hold)"
CLUSTER = "cluster = gpulease.LocalCluster(); client = distributed.Client(cluster)"


class Notebook:
    def __init__(self, folder):
        # ipykernel shows the output of other processes, unless it thinks that it is under test.
        env = {name: value for name, value in (os.environ | TESTS).items() if name != "PYTEST_CURRENT_TEST"}
        # Over TCP, another process may take a port between its choice and the kernel's start.
        self.manager = KernelManager(transport="ipc", ip=f"@gpulease-kernel-{uuid.uuid4().hex}")
        self.manager.start_kernel(cwd=folder, env=env)
        self.kernel = self.manager.client()
        self.kernel.start_channels()
        self.kernel.wait_for_ready(timeout=120)
        self.text, self.displays = "", []
        self.text_of_cell = ""

    def start(self, cell):
        self._cell = self.kernel.execute(cell, stop_on_error=False)
        self._is_done, self.error, self.text_of_cell = False, None, ""

    def until(self, condition):
        while not condition():
            message = SimpleNamespace(**self.kernel.get_iopub_msg(timeout=120))
            self.text += message.content.get("text", "")
            self.displays += filter(None, [message.content.get("data", {}).get("text/html")])
            self.error = message.content.get("ename", self.error)
            is_idle = message.content.get("execution_state") == "idle"
            if message.parent_header.get("msg_id") == self._cell:
                self._is_done |= is_idle
                self.text_of_cell += message.content.get("text", "")

    def run(self, *cells):
        for cell in cells:
            self.start(cell)
            self.until(lambda: self._is_done)
            assert not self.error, (cell, self.text)

    def interrupt(self):
        self.manager.interrupt_kernel()
        self.until(lambda: self._is_done)
        assert self.error == "KeyboardInterrupt"


@pytest.fixture
def notebook(driver, tmp_path, gate):
    driver.add(1)
    made = Notebook(tmp_path)
    try:
        made.run(IMPORTS, CLUSTER)
        yield made
        assert "Traceback" not in made.text and not driver.double_bookings()
    finally:
        made.kernel.stop_channels()
        made.manager.shutdown_kernel()


def test_map_shows_a_bar_and_labelled_lines_and_sees_new_globals(notebook):
    scale = "factor = 2\n@gpulease.task\ndef scale(x):\n    print('got', x)\n    return x * factor"
    notebook.run(scale, "assert gpulease.map(scale, [3, 4]) == [6, 8]")
    notebook.until(lambda: "[scale-1] got 4\n" in notebook.text)
    assert "[scale-0] got 3\n" in notebook.text and 'value="2" max="2"' in notebook.displays[-1]
    notebook.run("first = client.submit(scale, 3)\nassert first.result() == 6")
    notebook.until(lambda: re.search(r"\[scale-\w{6}\] got 3\n", notebook.text))
    notebook.run("factor = 5\nassert client.submit(scale, 3).result() == 15")
    notebook.run("assert 'A100' in cluster._repr_html_() + repr(cluster)\nclient.shutdown()")


def test_a_warning_shows_in_the_cell_that_runs(notebook):
    notebook.run("n = 0\ndef count(_):\n    global n\n    n += 1", "gpulease.map(count, [0])")
    notebook.until(lambda: "changes n" in notebook.text)
    assert "changes n" in notebook.text_of_cell


@pytest.mark.oldest
def test_an_interrupt_ends_the_tasks_whose_futures_nobody_has(notebook, gate):
    cells = {
        "gather": "client.gather(client.map(hold, [gate] * 2, ['gather', 'next']))",
        "result": "client.submit(hold, gate, 'result').result()",
        "map": "gpulease.map(hold, [gate], ['map'])",
    }
    for name, cell in cells.items():
        notebook.start(cell)
        pid = gate.pid(name)
        notebook.interrupt()
        wait_for(lambda pid=pid: not is_alive(pid))
    notebook.run("assert gpulease.map(abs, [-1]) == [1]")


def test_tasks_that_outlive_an_interrupt_are_named_to_those_behind_them(notebook, gate):
    notebook.start("kept = client.submit(hold, gate, 'kept', key='kept')\nkept.result()")
    gate.expect("kept")
    notebook.interrupt()
    notebook.start("gpulease.map(abs, [-1])")
    notebook.until(lambda: "gpulease.cancel_all()" in notebook.text)
    assert re.search(r"waits behind tasks from before you interrupted a cell: kept on \S+:0\.", notebook.text)
    notebook.interrupt()
    notebook.run("assert gpulease.cancel_all() == 1", "assert gpulease.map(abs, [-1]) == [1] and kept.cancelled()")


def test_the_clusters_cell_is_run_again(notebook, gate):
    notebook.run("distributed.fire_and_forget(client.submit(hold, gate, 'old', key='old'))")
    pid = gate.pid("old")
    notebook.run(CLUSTER, "import gc; gc.collect()")
    message = r"Another cluster of this process is still open, and its tasks hold GPUs: old on \S+:0\. To end them"
    assert len(re.findall(message, notebook.text)) == 1
    notebook.start("gpulease.map(work.open_gpus, [0])")
    notebook.until(lambda: len(re.findall(message, notebook.text)) == 2)
    notebook.interrupt()
    notebook.run("gpulease.cancel_all()", "assert gpulease.map(work.open_gpus, [0]) == [[0]]")
    assert not work.is_alive(pid)


@pytest.mark.parametrize(("way", "seeds", "steps"), [("map", [20], 12), ("submit", [21], 12), ("new", [22], 2)])
def test_projects_give_the_plain_loops_results_in_a_kernel(tmp_path, way, seeds, steps):
    cells = project_maker.write_projects(tmp_path / way, seeds, way, steps)
    made = Notebook(tmp_path / way)
    try:
        made.run(*cells)
    finally:
        made.kernel.stop_channels()
        made.manager.shutdown_kernel()
    assert project_maker.shown_in(tmp_path / way) == project_maker.as_a_script(tmp_path, seeds, "loop", steps)
