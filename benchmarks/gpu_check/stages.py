"""What runs, in which order, and for how long.

A benchmark chooses its place with `pytest.mark.gpu(stage="steps", family="lora")`. By default its stage is
"benchmarks" and its family is its file. It takes the `backend`, `device` and `toy` fixtures, and can make weights and
gradients with `gpu_workloads.py`. Figures from `side_by_side` and pytest's `record_property` reach the summary.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_check.jobs import Job, PytestJob
from benchmarks.gpu_check.plugin import GPU_BACKENDS
from benchmarks.gpu_check.scheduler import Scheduler
from benchmarks.gpu_check.summary import Summary


class Stage(NamedTuple):
    share: int
    """Of the time. No earlier stage can take it, and what this one leaves goes to the next."""
    timed: bool


STAGES = {
    "recommended-values": Stage(100, timed=False),  # The build and the listing run in this stage's time.
    "recommended": Stage(120, timed=True),
    "values": Stage(60, timed=False),
    "training": Stage(70, timed=True),
    "steps": Stage(45, timed=True),
    "refresh": Stage(45, timed=True),
    "benchmarks": Stage(40, timed=True),
    "tests": Stage(90, timed=False),
}
# A Triton test spends most of its time compiling, on one core, so long files are dealt out to several processes.
_MOST_TRITON_TESTS_IN_A_JOB = 16


class Work(NamedTuple):
    build: Sequence[str] | None
    benchmarks: Path
    tests: Path
    benchmark_options: Sequence[str] = ()


def deadlines(stages: Sequence[str], start: float, seconds: float) -> dict[str, float]:
    """When each of `stages` must have ended, in the order in which they run."""
    shares = {name: stage.share for name, stage in STAGES.items() if name in stages}
    ends, end = {}, start
    for name, share in shares.items():
        ends[name] = end = end + seconds * share / sum(shares.values())
    return ends


def run_stages(work: Work, ends: dict[str, float], summary: Summary, scheduler: Scheduler, scratch: Path) -> None:
    build = Job("the build", work.build, scratch) if work.build else None
    benchmarks = PytestJob("the list of benchmarks", [str(work.benchmarks), *work.benchmark_options], scratch)
    tests = PytestJob("the list of tests", [str(work.tests)], scratch)
    setup = summary.stages["setup"] = [benchmarks, *([build] if build else []), *([tests] if "tests" in ends else [])]
    first_end = next(iter(ends.values()))
    scheduler.together(setup, first_end, until=benchmarks)
    for entry in benchmarks.listed:
        if entry["stage"] not in (None, *STAGES):
            raise ValueError(f"{entry['test']} names the stage {entry['stage']!r}; there are {', '.join(STAGES)}")

    for name, end in ends.items():
        if not name.endswith("values"):  # Those start Triton's jobs at once, since they need nothing built.
            scheduler.together(setup, first_end)
        if name == "tests":
            jobs = _jobs(tests.listed, (), scratch, build)
        else:
            listed = [entry for entry in benchmarks.listed if (entry["stage"] or "benchmarks") == name]
            jobs = _jobs(listed, work.benchmark_options, scratch, build)
        summary.stages[name] = list(jobs)
        if STAGES[name].timed:
            scheduler.in_turn(jobs, end)
        else:
            scheduler.together([*setup, *jobs], end)


def _jobs(listed: list[dict[str, Any]], options: Sequence[str], scratch: Path, build: Job | None) -> list[PytestJob]:
    """One for each backend and family. Triton's come first, since it is the default backend."""
    groups: dict[tuple[str | None, str], list[str]] = {}
    for entry in sorted(listed, key=lambda entry: (*GPU_BACKENDS, None).index(entry["backend"])):
        groups.setdefault((entry["backend"], entry["family"]), []).append(entry["test"])
    jobs = []
    for (backend, family), tests in groups.items():
        size = _MOST_TRITON_TESTS_IN_A_JOB if backend == "triton" else len(tests)
        for first in range(0, len(tests), size):
            part = tests[first : first + size]
            name = ", ".join(filter(None, [backend, family, f"part {first // size + 1}" if part != tests else None]))
            files = dict.fromkeys(entry["file"] for entry in listed if entry["test"] in part)
            jobs.append(PytestJob(name, [*files, *options], scratch, part, build if backend == "cuda" else None))
    return jobs
