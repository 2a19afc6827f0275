"""`altopt run`: a program, unchanged, after `altopt.hf.install()`.

Nothing heavy is imported before the program asks for it, since programs set variables such as HF_HOME or
OMP_NUM_THREADS first, and some must be the first to import transformers.
"""

import importlib.abc
import importlib.util
import logging
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from altopt.cli.errors import UsageError, require_extra

SUMMARY = "run a program in which the Trainer's GaLore and 8-bit AdamW are altopt's"
_USAGE = "altopt run SCRIPT [ARGS...], or altopt run -m MODULE [ARGS...]"
_TRAINER, _SWAP = "transformers.trainer", "altopt.hf.swap"


def run(arguments: Sequence[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"usage: {_USAGE}\n\n{SUMMARY}")
        return 0
    is_module = arguments[:1] == ["-m"]
    if not (program := list(arguments[is_module:])) or program[0].startswith("-"):
        raise UsageError(f"name the program first: {_USAGE}")
    require_extra("transformers", "hf", "run")
    sys.argv = program
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    if not (importlib.util.find_spec(program[0].partition(".")[0]) if is_module else os.path.exists(program[0])):
        raise UsageError(f"there is no {'module' if is_module else 'file'} {program[0]!r}")
    log = _show_the_log()
    sys.meta_path.insert(0, _InstallWithTheTrainer())
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
    if _SWAP not in sys.modules or not sys.modules[_SWAP].Installation.has_built:
        log.warning(
            "no Trainer of this process built one of altopt's optimizers. Set optim to a name such as "
            "galore_adamw_8bit; if the program starts other processes, start each with altopt run"
        )
    return 0


def _show_the_log() -> logging.Logger:
    log, handler = logging.getLogger("altopt"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("altopt: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    log.propagate = False
    return log


class _InstallWithTheTrainer(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _TRAINER else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(_SWAP).install()

            spec.loader.exec_module = execute_and_install
        return spec
