"""Runs Python on the fake GPU."""

import argparse
import os
import sys

from tests.fake_gpu import KERNELS, build, environment

parser = argparse.ArgumentParser(
    "python -m tests.fake_gpu",
    usage="%(prog)s [--kernels KIND] [--optional] (script | -m module | -c code) [arguments]",
    description=__doc__,
)
parser.add_argument("--kernels", choices=KERNELS, default="cuda", help="what backend='auto' gets; cpp is the fastest")
parser.add_argument("--optional", action="store_true", help="where it cannot be built, run without it")


def main(arguments):
    own = 0
    while own < len(arguments) and arguments[own].startswith("--"):
        own += 2 if arguments[own] == "--kernels" else 1
    options = parser.parse_args(arguments[:own])
    if not (obstacle := build.obstacle()):
        build.library()
        os.environ |= environment(options.kernels)
    elif not options.optional:
        sys.exit(f"the fake GPU cannot be built: {obstacle}")
    os.execv(sys.executable, [sys.executable, *arguments[own:]])


main(sys.argv[1:])
