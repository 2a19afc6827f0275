"""Build, then run everything marked `gpu`, the most valuable first. Without a real GPU it is a dry run at toy sizes."""

import argparse
import importlib.metadata
import os
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.jobs import ROOT
from benchmarks.gpu_check.scheduler import Scheduler
from benchmarks.gpu_check.stages import STAGES, Work, deadlines, run_stages
from benchmarks.gpu_check.summary import Summary
from tests import fake_gpu

SECONDS, DRY_RUN_SECONDS = 570, 1800
_MOST_WORKERS = 16


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("folder", type=Path, help="receives summary.json and log.txt")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="run only these")
    parser.add_argument("--seconds", type=int, help=f"the time limit: {SECONDS}, or {DRY_RUN_SECONDS} in a dry run")
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    parser.add_argument("--workers", type=int, default=workers, help="the most processes at a time")
    parser.add_argument("--no-build", action="store_true", help="use the compiled modules as they are")
    options = parser.parse_args()
    if options.workers < 1 or (options.seconds is not None and options.seconds < 1):
        parser.error("--workers and --seconds must be positive")
    return options


def describe_machine() -> dict[str, Any]:
    import torch  # Here, so that the seconds it takes count towards the limit.

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_name(index) for index in range(count)]
    versions = {
        name: next((found.version for found in importlib.metadata.distributions(name=name)), None)
        for name in ("triton", "transformers", "peft")
    }
    return {
        "dry_run": not gpus or fake_gpu.is_active(),
        "gpus": gpus,
        "python": platform.python_version(),
        "torch": torch.__version__,
    } | versions


def main() -> int:
    start, options, machine = time.monotonic(), parse_options(), describe_machine()
    dry_run = machine["dry_run"]
    build = ["make", "kernels", f"RUN={sys.executable}", *(["CMAKE_FLAGS=-DALTOPT_EMULATE_CUDA=ON"] if dry_run else [])]
    work = Work(
        build=None if options.no_build else build,
        benchmarks=ROOT / "benchmarks",
        tests=ROOT / ("tests/gpu" if dry_run else "tests"),
        benchmark_options=["--toy"] if dry_run else [],
    )
    ends = deadlines(options.stages, start, options.seconds or (DRY_RUN_SECONDS if dry_run else SECONDS))
    summary = Summary(options.folder, machine)
    scheduler = Scheduler(summary, options.workers)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that no job outlives this process.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            run_stages(work, ends, summary, scheduler, Path(scratch))
            summary.finished = True
        finally:
            scheduler.stop(summary.jobs())
    figures = ["There is no real GPU: this was a dry run, and none of its figures counts."]
    print(*(figures if dry_run else summary.figure_lines()), *summary.failure_lines(), sep="\n")
    print(f"Wrote {summary.path}")
    return not summary.passed


if __name__ == "__main__":
    sys.exit(main())
