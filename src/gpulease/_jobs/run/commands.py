"""A run's jobs as the commands that its pool gets."""

import os
from dataclasses import replace

from gpulease._host.child.process_limits import ProcessLimits
from gpulease._host.child.shell import ShellCommand
from gpulease._host.child.submitter import Snapshot, Submitter, for_jobs, for_other_hosts, present_umask
from gpulease._host.files.server import file_server
from gpulease._jobs.code import snapshot
from gpulease._jobs.code.version import Version
from gpulease._jobs.plan.plan import CommandOptions, Job, Plan
from gpulease._jobs.pools.pool import Choice
from gpulease._jobs.run.folder import RunFolder


class RunCommands:
    def __init__(self, folder: RunFolder, pool: Choice) -> None:
        self.code: str | Version | None = os.getcwd()  # As in `Item`
        self._here = os.getcwd()
        self._folder = folder
        self._remote = pool.remote
        self._snapshots = folder.place_for(snapshot.FOLDER, remote=pool.remote)
        self._snapshot: Snapshot | None = None
        self._submitter = None
        if pool.has_own_environment:
            limits = ProcessLimits.of_this_process().for_other_hosts()
            self._submitter = Submitter(for_other_hosts(for_jobs(os.environ)), present_umask(), False, limits)

    def take_snapshot(self, plan: Plan) -> None:
        contents = snapshot.take(self._here, snapshot.commands_in(plan))
        self._snapshot = contents.store(self._snapshots)
        self.code = contents.version

    def of(self, job: Job, options: CommandOptions, earlier_tries: int) -> ShellCommand:
        command = job.to_run(earlier_tries)
        assert command.batch
        batch = command.batch._replace(submitter=self._submitter, snapshot=self._snapshot)
        log = self._folder.log_path(job)
        # On a shared disk, a resumed run waits by that lock for what is left of this one.
        command = replace(command, batch=batch, lock_file=self._folder.lock_file)
        if self._remote:
            return replace(
                command, caller_cwd=self._here, shipment=file_server.sign(options.shipment._replace(log=log))
            )
        signed = file_server.sign(options.shipment) if options.moves_files else None
        return replace(command, cwd=command.cwd or self._here, log=log, shipment=signed)

    def close(self) -> None:
        """Remove its snapshot, since a resumed run takes a new one."""
        snapshot.remove_unused(self._snapshots, ())
