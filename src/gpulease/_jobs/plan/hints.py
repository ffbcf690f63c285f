"""Notes on jobs whose own words do not fit their lease."""

import re

from gpulease._jobs.plan.plan import Job, Plan
from gpulease._model.units import plural

_WORTH_A_LOOK = re.compile(r"nproc|num.(gpus|proc)|parallel|cuda:|--gpu|--device|xargs|_VISIBLE_")
_COUNT = re.compile(r"--(?:nproc.per.node|num.gpus|num.processes|tensor.parallel.size)[= ]+[\"']?(\d{1,9})\b")
_INDEX = re.compile(
    r"(?:\bcuda:|--(?:gpu|gpu.ids?|device|device.ids?|gpus(?=[= ]\d+[, ]\d))[= ]+[\"']?)(?:\d+[, ])*(\d{1,9})(?![\w.])"
)
_ELSEWHERE = re.compile(r"\b(docker|podman|ssh) .*_VISIBLE_DEVICES=[\"']?\d", re.DOTALL)
_SPREADS = re.compile(r"\bxargs\b[^|]* (-P|--max-procs)|(^|[|;&(]) *parallel ")


def note_misfits(plan: Plan) -> None:
    for job in plan.jobs:
        if job.options.request.gpu_count and _WORTH_A_LOOK.search(job.text):
            _look_at(job, job.options.request.gpu_count, plan)


def _look_at(job: Job, gpus: int, plan: Plan) -> None:
    has = f"the job leases {plural(gpus, 'GPU')}"
    if (found := _COUNT.search(job.text)) and int(found[1]) > gpus:
        plan.note(job.line, f"this has {found[0]}, but {has}. To ask for more, use --gpus-per-task.", "count")
    if (found := _INDEX.search(job.text)) and int(found[1]) >= gpus:
        plan.note(job.line, f"this has {found[0]}, but {has}, and its GPUs are numbered from 0.", "index")
    if _ELSEWHERE.search(job.text):
        plan.note(job.line, "this hands CUDA_VISIBLE_DEVICES on to where the lease does not reach.", "handed on")
    if _SPREADS.search(job.text):
        plan.note(job.line, "this is one job, so all that it starts shares its lease. Write it as a loop.", "spreads")
