"""`make gpu-check`: build, then run the GPU benchmarks and tests, within eight minutes, and write JSON.

Without a GPU it is a dry run: emulated kernels, toy sizes, and only the tests in tests/gpu.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 450
GRACE_SECONDS = 10


def run_stage(command: list[str], log: Path, seconds: float) -> dict:
    """A stage that runs out of time is interrupted first, so that pytest still writes its report."""
    print(f"{log.stem}: {' '.join(command)}", flush=True)
    started, timed_out = time.monotonic(), False
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            process.wait(max(seconds, 1))
        except subprocess.TimeoutExpired:
            timed_out = True
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    passed = process.wait() == 0 and not timed_out
    if not passed:
        print(*log.read_text(errors="replace").splitlines()[-30:], sep="\n")
    return {"passed": passed, "timed_out": timed_out, "seconds": round(time.monotonic() - started, 1)}


def read_outcomes(report: Path) -> dict:
    """From pytest's JUnit report: how many tests passed, and which did not and why."""
    outcomes: dict = {"passed_tests": 0, "skipped": {}, "failed": {}}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        name = f"{case.get('classname')}::{case.get('name')}"
        verdicts = [part for part in case if part.tag in ("skipped", "failure", "error")]
        for verdict in verdicts:
            outcomes["skipped" if verdict.tag == "skipped" else "failed"][name] = verdict.get("message", "")[:500]
        outcomes["passed_tests"] += bool(case.get("name")) and not verdicts
    return outcomes


def run_pytest(name: str, arguments: list[str], folder: Path, seconds: float) -> dict:
    report = folder / f"{name}.xml"
    report.unlink(missing_ok=True)
    options = ["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors", f"--junitxml={report}"]
    stage = run_stage([sys.executable, "-m", "pytest", *options, *arguments], folder / f"{name}.log", seconds)
    return stage | read_outcomes(report)


def read_figures(report: Path) -> dict:
    text = report.read_text() if report.exists() else ""
    return {entry["name"]: entry["extra_info"] for entry in json.loads(text)["benchmarks"]} if text else {}


def check(folder: Path) -> dict:
    deadline = time.monotonic() + TOTAL_SECONDS
    dry_run = not torch.cuda.is_available()
    flags = ["CMAKE_FLAGS=-DALTOPT_EMULATE_CUDA=ON"] if dry_run else []
    stages = {"build": run_stage(["make", "kernels", f"RUN={sys.executable}", *flags], folder / "build.log", 240)}

    # Benchmarks run alone, and first, so that slow tests cannot leave them without time.
    figures = folder / "benchmarks.json"
    figures.unlink(missing_ok=True)
    arguments = ["benchmarks", f"--benchmark-json={figures}", *(["--toy"] if dry_run else [])]
    stages["benchmarks"] = run_pytest("benchmarks", arguments, folder, (deadline - time.monotonic()) / 2)

    # Tests spend most of their time compiling Triton kernels, which takes a core each.
    arguments = ["tests/gpu"] if dry_run else ["tests", "-n", str(min(os.cpu_count() or 1, 16)), "--dist=worksteal"]
    stages["tests"] = run_pytest("tests", arguments, folder, deadline - time.monotonic())
    return {
        "passed": all(stage["passed"] for stage in stages.values()),
        "dry_run": dry_run,
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": next((found.version for found in importlib.metadata.distributions(name="triton")), None),
        "stages": stages,
        "figures": read_figures(figures),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="receives summary.json, benchmarks.json and the logs")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    summary = check(folder)
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    for name, stage in summary["stages"].items():
        verdict = "passed" if stage["passed"] else "RAN OUT OF TIME" if stage["timed_out"] else "FAILED"
        print(f"{name}: {verdict} ({stage['seconds']} s)")
    if summary["dry_run"]:
        print("There is no GPU: this was a dry run, and none of its figures counts.")
    else:
        for name, figures in summary["figures"].items():
            for label, bar in figures["bars"].items():
                print(f"{name}: {label} = {bar['value']:.3g} ({bar['target']}: {'met' if bar['met'] else 'MISSED'})")
    print(f"Wrote {folder / 'summary.json'}")
    return not summary["passed"]


if __name__ == "__main__":
    sys.exit(main())
