"""How many jobs fit, and roughly what a build costs."""

from tfbuild.plan.model import Facts, Kind, Remarks, Request
from tfbuild.records import Record
from tfbuild.units import GIB, show_size

MAX_JOBS = 64  # Bazel has been seen to hang with far more.


class Cost(Record, frozen=True):
    memory_per_job: int
    memory_besides: int  # Bazel's server, mostly.
    disk: int
    core_minutes: int


_COSTS = {
    "quick": Cost(GIB, 0, 4 * GIB, 12),
    "lite": Cost(GIB, GIB, 4 * GIB, 20),
    "full": Cost(5 * GIB // 2, 3 * GIB, 40 * GIB, 1800),
    "cuda": Cost(3 * GIB, 3 * GIB, 70 * GIB, 3000),
}


def cost(kind: Kind, cuda: bool) -> Cost:
    return _COSTS["cuda" if cuda else kind]


def memory(request: Request, facts: Facts) -> int | None:
    limits = [request.memory, facts.engine.memory or facts.host.memory]
    return min(filter(None, limits), default=None)


def jobs(request: Request, facts: Facts, remarks: Remarks) -> int:
    needs, available = cost(request.kind, request.cuda), memory(request, facts)
    cores = facts.engine.cores or facts.host.cores or 1
    fitting = max(1, (available - needs.memory_besides) // needs.memory_per_job) if available else cores
    if available and available < needs.memory_besides + needs.memory_per_job:
        remarks.warnings.append(f"{show_size(available)} of memory may be too little even for one job.")
    if request.jobs:
        count, reason = request.jobs, "given with --jobs"
        if count > fitting and not request.remote_executor:
            remarks.warnings.append(f"{count} jobs may run out of memory; about {fitting} fit.")
    elif request.remote_executor:
        count, reason = MAX_JOBS, "the cluster does the work"
    elif fitting < min(cores, MAX_JOBS):
        count = fitting
        reason = f"{show_size(available or 0)} of memory at {show_size(needs.memory_per_job)} a job; there are {cores} cores"
    else:
        count = min(cores, MAX_JOBS)
        reason = f"{cores} usable cores, with {show_size(needs.memory_per_job)} of memory for each job"
    remarks.because(reason, "jobs")
    return count
