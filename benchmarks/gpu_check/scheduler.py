"""Running jobs against a deadline: side by side, or one at a time where they measure time."""

import signal
import time
from collections.abc import Callable, Sequence

from benchmarks.gpu_check.jobs import Job, PytestJob
from benchmarks.gpu_check.summary import Summary

_POLL_SECONDS = 0.05
_SECONDS_TO_DIE = 3


class Scheduler:
    """Deadlines are readings of `time.monotonic`."""

    def __init__(self, summary: Summary, workers: int) -> None:
        self._summary, self._workers = summary, workers

    def together(self, jobs: Sequence[Job], deadline: float, until: Job | None = None) -> None:
        """Keep every worker busy. With `until`, return once that job has ended, and leave the others running."""
        awaited = [until] if until else jobs

        def advance() -> bool:
            for job in jobs:
                if sum(other.state == "running" for other in jobs) < self._workers and _start_if_possible(job):
                    job.release()
            return all(job.ended for job in awaited)

        self._wait(advance, deadline)
        self.stop(awaited)

    def in_turn(self, jobs: Sequence[PytestJob], deadline: float) -> None:
        """Processes import side by side, which takes seconds. Then each runs while the others sleep."""
        for index, job in enumerate(jobs):
            if index % self._workers == 0 and time.monotonic() < deadline:
                self._load(jobs[index : index + self._workers], _part_of_the_time(1 / 3, deadline))
            job.release()
            # Up to twice an equal share, since some jobs are longer. The last one gets all that is left.
            self._finish(job, _part_of_the_time(2 / (len(jobs) - index + 1), deadline))

    def stop(self, jobs: Sequence[Job]) -> None:
        """SIGTERM comes first, at which a pytest job writes its stack to the log."""
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            for job in jobs:
                job.stop(signal_number)
            self._wait(lambda: all(job.ended for job in jobs), time.monotonic() + _SECONDS_TO_DIE)
        for job in jobs:
            if not job.ended:
                job.end("timed out", "it outlived SIGKILL, so it may have disturbed later timings")
        self._summary.write()

    def _load(self, jobs: Sequence[PytestJob], deadline: float) -> None:
        for job in jobs:
            _start_if_possible(job)
        self._wait(lambda: all(job.ready or job.ended for job in jobs), deadline)

    def _finish(self, job: Job, deadline: float) -> None:
        self._wait(lambda: job.ended, deadline)
        self.stop([job])

    def _wait(self, done: Callable[[], bool], deadline: float) -> None:
        while True:
            for job in self._summary.jobs():
                if job.state == "running":
                    job.poll()
            self._summary.write()
            if time.monotonic() >= deadline or done():
                return
            time.sleep(_POLL_SECONDS)


def _start_if_possible(job: Job) -> bool:
    if job.state != "waiting" or (job.needs and not job.needs.ended):
        return False
    if job.needs and job.needs.state != "passed":
        job.end("not run", f"it needs {job.needs.name}, whose state is: {job.needs.state}")
        return False
    job.start()
    return True


def _part_of_the_time(part: float, deadline: float) -> float:
    now = time.monotonic()
    return now + part * (deadline - now)
