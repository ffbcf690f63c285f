"""`gpulease exec`, also under a real shell on a pseudo-terminal."""

import json
import os
import signal
import subprocess
import sys
from itertools import pairwise

import psutil
import pytest
import work
from work import is_alive, wait_for


def hold(gate, name):
    return (*work.COMMAND.split(), 1, gate.folder, name)


def holders(cli):
    return [gpu["held_by"] for gpu in json.loads(cli.here("status", "--json").stdout)["gpus"]]


def test_pipes_status_and_environment(cli, driver):
    driver.add(3)
    done = cli(
        "exec",
        "--pin",
        "2,1",
        "--env",
        "A=b c",
        "--cpus",
        1,
        "sh",
        "-c",
        'cat; echo "$A $OMP_NUM_THREADS"; exit 7',
        input="in\n",
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "in\nb c 1\n", "")
    assert cli("exec", "--gpus", 2, "--devices", "1,2", "echo $CUDA_VISIBLE_DEVICES | cat").stdout == "2,1\n"
    assert cli("exec", "--gpus", 0.25, "printenv", "XLA_PYTHON_CLIENT_PREALLOCATE").stdout == "false\n"
    assert cli("exec", "--", "printf", "%s|", "a b", "$HOME", "*", "").stdout == "a b|$HOME|*||"
    assert cli("exec", "kill -SEGV $$").returncode == 128 + signal.SIGSEGV
    assert cli("exec", "sh -c 'exit 5' | tee log").returncode == 5
    late = [cli("exec", *end, "true", "--gpus=2").stderr for end in ((), ("--",))]
    assert ("--gpus goes to your command" in late[0], late[1]) == (True, "")
    assert cli("exec", "no-such-program", "x").returncode == 127
    assert cli("exec", "--retries", 2, "echo $GPULEASE_RESTARTS; exit 1").stdout.split() == ["0", "1", "2"]
    timed_out = cli("exec", "--timeout", 0.2, "trap '' TERM; sleep 200")
    assert (timed_out.returncode, "past its timeout" in timed_out.stderr) == (124, True)
    greedy = cli(
        "exec", "--memory", "100MB", sys.executable, "-c", "x = b'x' * 300_000_000; import time; time.sleep(200)"
    )
    assert (greedy.returncode, "more RAM" in greedy.stderr) == (137, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--gpus", 3, "true"), "this host can never give"),
        (("--ranks", 2, "true"), "Use gpulease submit"),
        (("CUDA_VISIBLE_DEVICES=1", "true"), "The lease chooses the GPUs"),
        (("--timeout", "soon", "true"), "is not a duration"),
        (("",), "The command is empty"),
    ],
)
def test_refusals(cli, driver, arguments, message):
    driver.add(2)
    done = cli.here("exec", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_inside_a_lease_it_does_not_wait_for_itself(cli, driver):
    driver.add(2)
    inner = (sys.executable, "-m", "gpulease", "exec")
    assert cli("exec", "--pin", 1, *inner, "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
    assert "under a lease already" in cli("exec", *inner, "--gpus", 2, "true").stderr


def test_it_says_what_it_waits_for_and_anyone_sees_both(cli, driver, gate, outsider):
    driver.add(2)
    outsider(0, 30)
    first = cli.start("exec", *hold(gate, "first"))
    gate.expect("first")
    second = cli.serve("exec", *hold(gate, "second"), until=f"pid {first.pid})")
    assert "GPU 0 (NVIDIA A100, 40 GB): in use by processes outside" in second.log.read_text()
    status = json.loads(cli.here("status", "--json").stdout)
    assert [gpu["health"] for gpu in status["gpus"]] == ["in outside use", "held by another run"]
    assert (status["gpus"][1]["held_by"]["pid"], [each["pid"] for each in status["others_waiting"]]) == (
        first.pid,
        [second.pid],
    )
    assert f"pid {second.pid}" in cli.here("status").stdout
    gate.open()
    assert (first.wait(), second.wait(), driver.double_bookings()) == (0, 0, [])
    assert "got GPU 1 after" in second.log.read_text()


@pytest.mark.parametrize(
    "victims", ["exec", "holder", "template", "keeper", "exec holder", "template keeper", "exec holder template keeper"]
)
def test_after_kill_9_the_lease_lasts_exactly_as_long_as_the_last_process(cli, driver, gate, victims):
    driver.add(1)
    first = cli.start("exec", f"trap '' TERM; setsid {work.COMMAND} 1 {gate.folder} first & wait")
    command = gate.pid("first")
    ours = {"exec": psutil.Process(first.pid)}
    for parent, child in pairwise(["exec", "holder", "template", "keeper"]):
        [ours[child]] = ours[parent].children()
    second = cli.serve("exec", *hold(gate, "second"), until="waiting")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for name in victims.split():
            os.kill(ours[name].pid, number)
    if "template keeper" in victims:  # Nobody is left to end the command.
        wait_for(lambda: holders(cli) == [None])
    if "template" in victims:
        assert is_alive(command)
        assert "second" not in gate.arrived()
        gate.open("first")
    gate.expect("second")
    gate.open()
    assert (second.wait(), is_alive(command), driver.double_bookings()) == (0, False, [])


def test_background_work_keeps_the_lease(cli, driver, gate):
    driver.add(1)
    done = cli("exec", f"{work.COMMAND} 1 {gate.folder} left >/dev/null 2>&1 &")
    assert (done.returncode, f"(pid {gate.pid('left')}) in the background" in done.stderr) == (0, True)
    wait_for(lambda: holders(cli)[0]["pid"] == gate.pid("left"))
    gate.open()
    assert (cli("exec", *hold(gate, "next")).returncode, driver.double_bookings()) == (0, [])


def test_descriptors_are_inherited_and_no_reader_waits_for_background_work(cli, driver, gate):
    driver.add(1)
    line = f"cat $0 >&7; {work.COMMAND} 1 {gate.folder} left >/dev/null 2>&1 7>&- &"
    script = f"{sys.executable} -m gpulease exec -- bash -c '{line}' <(echo through) 7>&1 | cat"
    done = subprocess.run(["bash", "-c", script], env=os.environ | driver.env, capture_output=True, text=True)
    assert done.stdout == "through\n"
    assert is_alive(gate.pid("left"))
    gate.open()


def test_signals_are_passed_on_and_nohup_is_respected(cli, driver, gate):
    driver.add(1)
    line = f"trap 'touch {gate.folder}/at-told' USR1; {work.COMMAND} 1 {gate.folder} a & wait; wait"
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    running = cli.start("exec", line)
    signal.signal(signal.SIGHUP, before)
    command = gate.pid("a")
    os.kill(command, signal.SIGHUP)
    running.send_signal(signal.SIGHUP)
    running.send_signal(signal.SIGUSR1)
    gate.expect("told")
    assert is_alive(command)
    running.terminate()
    assert running.wait() == 128 + signal.SIGTERM
    assert not is_alive(command)


def test_a_queue_that_its_command_wakes_outlives_it(queue, cli, driver, gate):
    driver.add(2)
    queue("submit", "true")
    wait_for(lambda: not queue.processes())
    done = cli("exec", sys.executable, "-m", "gpulease", "submit", *hold(gate, "queued"))
    assert (done.returncode, "in the background" in done.stderr) == (0, False)
    parents = psutil.Process(gate.pid("queued")).parents()
    assert not any("exec" in each.cmdline() for each in parents)
    gate.open()
    assert queue("wait").returncode == 0
    assert queue.jobs()[2]["tries"] == 1


def test_a_frozen_waiter_blocks_nobody(cli, driver, gate):
    driver.add(2)
    cli.start("exec", *hold(gate, "long"))
    gate.expect("long")
    wide = cli.serve("exec", "--gpus", 2, "true", until="waiting")
    narrow = cli.serve("exec", *hold(gate, "narrow"), until=f"pid {wide.pid}), whose turn it is")
    wide.send_signal(signal.SIGSTOP)
    gate.expect("narrow")
    assert f"(pid {wide.pid}) does not answer" in " ".join(cli.here("status").stdout.split())
    wide.send_signal(signal.SIGCONT)
    gate.open()
    assert (narrow.wait(), wide.wait()) == (0, 0)


def test_many_at_once_never_share_a_gpu(cli, driver):
    driver.add(3)
    started = [cli.start("exec", "--gpus", 1 + n % 3, *work.COMMAND.split(), 1) for n in range(9)]
    assert ([each.wait() for each in started], driver.double_bookings()) == ([0] * 9, [])


def test_it_gives_way_and_starts_again(cli, driver, gate):
    driver.add(1)
    line = f"trap 'exit 0' USR1; {work.COMMAND} 1 {gate.folder} try-$GPULEASE_RESTARTS & wait"
    filler = cli.start("exec", "--preemptible", "--stop-signal", "USR1", line, env={"DASK_GPULEASE__LEAST_RUN": "0"})
    gate.expect("try-0")
    patient = cli.serve("exec", "true", until=f"pid {filler.pid}, preemptible")  # Its priority is no higher.
    assert (cli("exec", "--priority", 1, *work.COMMAND.split(), 1).returncode, patient.wait()) == (0, 0)
    gate.expect("try-1")
    gate.open()
    assert (filler.wait(), "gave way" in filler.stderr.read(), driver.double_bookings()) == (0, True, [])


def test_a_repl_with_ctrl_c_and_ctrl_z(terminal, driver):
    driver.add(2)
    terminal.type(f"gpulease exec --pin 1 -- {sys.executable} -q\n", expect=">>> ")
    terminal.type(
        "import os, time; print('GPU', os.environ['CUDA_VISIBLE_DEVICES'], os.isatty(0))\n", expect="GPU 1 True"
    )
    # Short naps, because Python misses a signal that comes just as a sleep begins.
    terminal.type("print('asleep'.upper()); [time.sleep(0.01) for _ in range(20_000)]\n", expect="ASLEEP")
    terminal.type("\x03", expect="KeyboardInterrupt")
    terminal.type("\x1a", expect="Stopped")
    terminal.type("gpulease devices\n", expect="A100")  # It stays stopped for longer than any of its waits.
    terminal.type("fg\n", expect="--pin 1")
    terminal.type("time.sleep(0.3); print('back'.upper())\n", expect="BACK")
    terminal.type("os._exit(6 * 7)\n", expect="PROMPT")
    terminal.type("echo status=$?\n", expect="status=42")


def test_a_run_after_ctrl_z_frees_its_gpus_and_starts_no_more(terminal, cli, driver, gate):
    driver.add(1)
    jobs = cli.file(f"{work.COMMAND} 1 {gate.folder} first", f"sh -c 'touch {gate.folder}/at-second; exec sleep 200'")
    terminal.type(f"gpulease run {jobs}\n")
    gate.expect("first")
    terminal.type("\x1a", expect="Stopped")
    wait_for(lambda: "paused" in cli("explain", 2).stdout)
    gate.open()
    assert cli("exec", "true").returncode == 0
    assert gate.arrived() == {"first"}
    terminal.type("fg\n")
    gate.expect("second")
    terminal.type("\x03", expect="1 succeeded, 1 not finished")
    terminal.type("echo status=$?\n", expect="status=130")
    _, cut_off = json.loads(cli("jobs", "--json", "--run-dir", "gpulease-runs/jobs-1").stdout)
    assert cut_off["started"] <= cut_off["ended"]


def test_a_suspended_run_with_no_terminal_frees_its_gpu(cli, driver, gate):
    driver.add(1)
    run = cli.start("run", cli.file(f"{work.COMMAND} 1 {gate.folder} first"))
    gate.expect("first")
    run.send_signal(signal.SIGSTOP)
    gate.open()
    assert cli("exec", "true").returncode == 0
    run.send_signal(signal.SIGCONT)
    assert run.wait() == 0


def test_ctrl_c_ends_a_wait_and_a_loop(terminal, cli, driver, gate):
    driver.add(1)
    terminal.type(f"for n in 1 2; do gpulease exec -- sh -c 'touch {gate.folder}/at-'$n'; exec sleep 200'; done\n")
    gate.expect(1)
    terminal.type("\x03", expect="PROMPT")
    cli.start("exec", *hold(gate, "other"))
    gate.expect("other")
    terminal.type("gpulease exec true\n", expect="waiting for 1 GPU")
    terminal.type("\x03", expect="PROMPT")
    terminal.type("echo status=$?\n", expect="status=130")
    assert gate.arrived() == {"1", "other"}


def test_logging_out_ends_exec_but_not_the_queue(terminal, queue, driver, gate):
    driver.add(2)
    terminal.type(f"gpulease submit {work.COMMAND} 1 {gate.folder} queued\n", expect="Started your queue")
    terminal.type(f"gpulease exec \"trap '' HUP; {work.COMMAND} 1 {gate.folder} typed\"\n")
    queued, typed = gate.pid("queued"), gate.pid("typed")
    terminal.hang_up()
    wait_for(lambda: not is_alive(typed))
    assert is_alive(queued)
    gate.open()
    assert (queue("wait").returncode, queue.jobs()[1]["tries"]) == (0, 1)
