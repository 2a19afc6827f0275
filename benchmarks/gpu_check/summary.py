"""The results so far: summary.json, log.txt and the lines on the terminal."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.jobs import Job, PytestJob

_MOST_FAILURES_PRINTED = 20


class Summary:
    def __init__(self, folder: Path, machine: dict[str, Any]) -> None:
        self.path, self._log, self._machine = folder / "summary.json", folder / "log.txt", machine
        self.stages: dict[str, list[Job]] = {}
        self.finished = False
        self._written: dict[str, Any] = {}
        self._logged: set[Job] = set()
        folder.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")
        self.write()

    def jobs(self) -> list[Job]:
        return [job for jobs in self.stages.values() for job in jobs]

    @property
    def passed(self) -> bool:
        return self.finished and all(job.state == "passed" for job in self.jobs())

    def figures(self) -> dict[str, dict[str, Any]]:
        jobs = [job for job in self.jobs() if isinstance(job, PytestJob)]
        return {test: figures for job in jobs for test, figures in job.figures.items()}

    def write(self) -> None:
        """Bring both files up to date. The summary is replaced whole, so it is valid JSON whenever the run is cut."""
        stages = {stage: {job.name: job.outcome() for job in jobs} for stage, jobs in self.stages.items()}
        verdict = {"finished": self.finished, "passed": self.passed}
        content = verdict | self._machine | {"figures": self.figures(), "stages": stages}
        if content != self._written:
            draft = self.path.with_suffix(".tmp")
            draft.write_text(json.dumps(content, indent=2) + "\n")
            draft.replace(self.path)
            self._written = content
        for stage, jobs in self.stages.items():
            for job in jobs:
                if job.ended and job not in self._logged:
                    self._logged.add(job)
                    line = f"{stage}: {job.name}: {job.state} ({job.seconds:.1f} s)"
                    print(line, flush=True)
                    with self._log.open("a") as log:
                        log.write(f"##### {line}\n{job.log()}\n")

    def failure_lines(self) -> Iterator[str]:
        failed = [test for job in self.jobs() for test in job.outcome().get("failed", ())]
        yield from (f"FAILED {test}" for test in failed[:_MOST_FAILURES_PRINTED])
        passed = sum(job.state == "passed" for job in self.jobs())
        yield f"{passed} of {len(self.jobs())} jobs passed, and {len(failed)} tests failed."

    def figure_lines(self) -> Iterator[str]:
        for test, figures in self.figures().items():
            shown = "; ".join(f"{label} = {_shown(value)}" for label, value in figures.items())
            yield f"{test.partition('::')[2]}: {shown}"


def _shown(figure: Any) -> str:
    if isinstance(figure, dict):
        return f"{_shown(figure['value'])} ({figure['target']}: {'met' if figure['met'] else 'MISSED'})"
    return f"{figure:.3g}" if isinstance(figure, float) else str(figure)
