"""Tune every row on `dev`, run its seeds on `test`, and report. Stored runs are not repeated.

    python -m benchmarks.proof DATA [--tasks sagas] [--rows galore_muon] [--plot rates.png]

`DATA` holds `tinyshakespeare.txt`, `sagas/{train,dev,test}.txt` and `advising/{train,dev,test}.jsonl`.
"""

import argparse
from pathlib import Path

from benchmarks.proof import report
from benchmarks.proof.runs import ROWS
from benchmarks.proof.sweep import Sweep, in_new_process
from benchmarks.proof.tasks import TASKS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    parser.add_argument("--plot", type=Path, help="where to draw loss against rate")
    options = parser.parse_args()
    sweeps = [Sweep(name, TASKS[name](options.data), options.results, in_new_process) for name in options.tasks]
    for sweep in sweeps:
        print(report.table(sweep, options.rows), end="\n\n", flush=True)
    if options.plot:
        report.plot(sweeps, options.rows, options.plot)


if __name__ == "__main__":
    main()
