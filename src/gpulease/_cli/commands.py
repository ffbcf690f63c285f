"""The flags of the commands that are slow to import. Each parses first, so that help and mistakes are quick."""

import os
import sys
from pathlib import Path

from gpulease._cli.flags import POOL_FLAGS, CommandParser, max_failures, on_end_command, pool_flags, task_flags
from gpulease._model.errors import InputError


def run(parser: CommandParser) -> int:
    """Run a script, a list of commands or a sweep, on leased GPUs.

    gpulease run sweep.sh
    gpulease run --param lr=0.1,0.01 --param seed=1..3 -- python train.py --lr {lr} --seed {seed}

    A line such as "#gpulease --gpus-per-task 2 --timeout 1h" sets options for the
    lines that follow. Exits with 0 if all succeeded, 1 if some failed, 2 on bad
    input (no job ran), 130 if interrupted, and 75 if its own Slurm job ran out of
    time or was pre-empted.
    """
    parser.unknown_flag_advice = "\nPut -- before a sweep's command, or before flags for a script."
    parser.group_rare_flags()
    parser.add_positional("FILE", "A shell script, or one command a line; - reads standard input.")
    parser.add_positional("ARGUMENT", "For the script. Put -- before any flags.", nargs="*")
    parser.add_limit_flag()
    parser.add_flag("--dry-run", "", "Print the jobs and their order, and start none. A script's set-up lines do run.")
    parser.add_flag("--unordered", "", "Drop the order that a script implies. 'wait' still holds.")
    parser.add_flag("--detach", "", "Hand the jobs to your lasting queue, and print their ids.")
    parser.add_flag("--run-dir", "DIR", "For logs and the journal (default: in gpulease-runs/).", type=Path)
    parser.add_flag("--resume", "", "Skip what already succeeded, and keep the earlier flags.")
    parser.add_task_flags()
    args = parser.parse("--param", "--params", "--max-failures", "--snapshot", "--on-end", "--json", *POOL_FLAGS)
    from gpulease._cli.run import Source, detach_source, run_source
    from gpulease._cli.run_in_slurm import once_for_all_tasks
    from gpulease._jobs.run.folder import DEFAULT_PARENT, RunFlags

    source = Source([args.file, *args.argument], args.param or (), args.params or ())
    if source.is_sweep and "--" in sys.argv and len(source.words) > len(sys.argv) - sys.argv.index("--") - 1:
        raise InputError(f"{args.file!r} stands before the --. Separate a parameter's values with commas: lr=0.1,0.01.")
    words = source.words if source.is_sweep else source.words[1:]
    given = RunFlags(task_flags(args), pool_flags(args), list(words), args.unordered, max_failures(args))
    origin = {"folder": os.getcwd(), **source._asdict()}
    given = given._replace(on_end=on_end_command(args), snapshot=args.snapshot, source=origin)
    if args.detach and (args.resume or args.run_dir):
        raise InputError(
            "With --detach the queue keeps the logs and results. Leave out --resume and --run-dir; "
            "`gpulease retry --failed` runs its failed jobs again."
        )
    with once_for_all_tasks(args.run_dir or DEFAULT_PARENT) as is_ours:
        if not is_ours:
            return 0
        if args.detach and not args.dry_run:
            return detach_source(source, given, as_json=args.json)
        return run_source(source, given, args.run_dir, resume=args.resume, dry_run=args.dry_run, as_json=args.json)


def scheduler(parser: CommandParser) -> None:
    """Start a cluster that other machines can join, until Ctrl-C."""
    parser.add_flag("--cluster-file", "FILE", "Required. Write the address and keys here.", type=Path, required=True)
    parser.add_flag("--port", "N", "Listen on this port (default: any that is free).", type=int, default=0)
    parser.add_flag(
        "--dashboard-address", "HOST:PORT", "It has no password (default: 127.0.0.1, any port).", default="127.0.0.1:0"
    )
    parser.add_flag("--with-worker", "", "Also offer this host's GPUs.")
    args = parser.parse("--gpus", "--devices", "--simulate", "--threads", "--require", "--host", "--interface")
    from gpulease._cli.serve import serve_scheduler

    serve_scheduler(args)


def worker(parser: CommandParser) -> None:
    """Offer this machine's GPUs to a cluster, until Ctrl-C. It rejoins a scheduler that is restarted."""
    parser.add_flag("--cluster-file", "FILE", "Required. The scheduler may write it later.", type=Path, required=True)
    parser.add_flag("--name", "NAME", "A name for Dask's workers=.")
    parser.add_flag("--wait", "TIME", "Give up on the scheduler after this (default: never; 10m if it is lost).")
    parser.add_flag("--stay", "", "Once a scheduler has gone, wait for the next for ever.")
    parser.add_flag("--local-directory", "DIR", "For scratch files.")
    parser.add_flag("--resources", "NAME=N,...", "Dask's other resources.", default="")
    args = parser.parse("--gpus", "--devices", "--simulate", "--threads", "--require", "--host", "--interface")
    from gpulease._cli.serve import serve_worker

    serve_worker(args)


def doctor(parser: CommandParser) -> int:
    """Say why each installed framework does or does not see the GPUs.

    Exits with 1 if something is wrong. With --slurm it submits a real job, as
    `run` would with the same flags, and checks there. With --hosts it checks each.
    """
    parser.group_rare_flags()
    args = parser.parse("--json", *POOL_FLAGS)
    from gpulease._cli.doctor import run_doctor

    return run_doctor(pool_flags(args), as_json=args.json)


def _ssh(parser: CommandParser) -> None:
    """Be a host of --hosts, for the gpulease at the other end of standard input and output."""
    parser.parse()
    from gpulease._dask.deploy.ssh.host_main import main

    main()
