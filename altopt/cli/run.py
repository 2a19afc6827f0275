"""`altopt run`: a program, unchanged, whose Trainers build altopt's optimizers.

The command replaces itself with `python`, so the program starts and ends as it always does. `startup/sitecustomize.py`
gives it a `Watcher`, which imports nothing heavy before the program does: programs set variables such as HF_HOME or
OMP_NUM_THREADS first, and some must be the first to import transformers.
"""

import gc
import importlib
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from altopt.cli.errors import UsageError, require_extra

SUMMARY = "run a program whose Trainers then use altopt's optimizers"
_USAGE = "altopt run [--method NAME] [--options KEY=VALUE,...] (SCRIPT | -m MODULE) [ARGS...]"
_HELP = "With either flag, every Trainer trains as under altopt.prepare. Without, the script's optim chooses."
_HAS_BUILT = "ALTOPT_RUN_HAS_BUILT"
"""This flag is in the environment, so that it also holds for the processes that the program starts later."""


def run(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"usage: {_USAGE}\n\n{SUMMARY}.\n{_HELP}")
        return 0
    flags, program = dict[str, str](), list(arguments)
    while len(program) > 1 and (flag := program[0].partition("="))[0] in {"--method", "--options"} - flags.keys():
        flags[flag[0]], program = (flag[2], program[1:]) if flag[1] else (program[1], program[2:])
    if not program[(is_module := program[:1] == ["-m"]) :] or program[is_module].startswith("-"):
        raise UsageError(f"name the program after the flags, each given once: {_USAGE}")
    require_extra("transformers", "hf", "run")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError("run reaches the program through PYTHONPATH and site, so start python without -E, -I or -S")
    folders = [os.path.join(os.path.dirname(__file__), "startup"), os.environ.get("PYTHONPATH")]
    environment = {name: value for name, value in os.environ.items() if name != _HAS_BUILT}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "ALTOPT_RUN_PREFIX": sys.prefix}
    environment["ALTOPT_RUN_OPTIONS"] = _checked_options(flags) if flags else ""
    command = [sys.executable, *_python_flags(arguments), *program]
    if sys.platform != "win32":  # Windows cannot replace a process, so there this one waits for the program.
        os.execve(sys.executable, command, environment)
    return importlib.import_module("subprocess").call(command, env=environment)


def _checked_options(flags: dict[str, str]) -> str:
    from altopt.recipes import choose, parsed  # This process is about to be replaced, so torch does not stay.

    text = (f"method={flags['--method']}," if "--method" in flags else "") + flags.get("--options", "")
    try:
        choice = choose(options := parsed(text))
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
    return text if "method" in options else f"method={choice.method},{text}"


def _python_flags(arguments: list[str]) -> list[str]:
    """The flags that this interpreter was started with, such as the `-u` that torchrun adds."""
    if sys.orig_argv[-len(arguments) - 1 :] != ["run", *arguments]:
        return []
    flags = sys.orig_argv[1 : -len(arguments) - 2]
    last = [re.sub(r"^(-[a-zA-Z]*)[mc]$", r"\1", flag) for flag in flags[-1:] if flag not in ("-m", "-c")]
    return flags[:-1] + last  # The `-m` or `-c` that named altopt is gone, also from a cluster such as `-um`.


class Watcher:
    """An import hook that acts once the program has imported torch's optimizers, the Trainer, or LLaMA-Factory."""

    def __init__(self) -> None:
        self._actions: dict[str, Callable[[ModuleType], object]] = {
            "torch.optim.optimizer": _watch_steps,
            "transformers.trainer": lambda _: importlib.import_module("altopt.hf"),
            "altopt.hf": _install,
            "llamafactory.hparams.parser": _take_over_llama_factorys_galore,
        }

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :] if name in self._actions else []
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if action := self._actions.pop(module.__name__, None):
                    action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def _install(hf: ModuleType) -> None:
    hf.install(**importlib.import_module("altopt.recipes").parsed(os.environ["ALTOPT_RUN_OPTIONS"]))


def _take_over_llama_factorys_galore(parser: ModuleType) -> None:
    importlib.import_module("altopt.hf.llama_factory").take_over_galore(parser)


def _watch_steps(optimizers: ModuleType) -> None:
    import logging

    log, handler = logging.getLogger("altopt"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("altopt: %(message)s"))
    log.addHandler(handler)
    log.filters.clear()  # Axolotl gives every other package's logger a filter that passes only warnings.
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    log.propagate = False
    optimizers.register_optimizer_step_pre_hook(_require_one_of_ours)


def _require_one_of_ours(optimizer: object, *_: object) -> None:
    if _HAS_BUILT in os.environ:
        return
    from altopt.optim.optimizer import RuleOptimizer

    # `isinstance` would ask each object for its class, which a proxy may answer with an error.
    if not isinstance(optimizer, RuleOptimizer) and not any(RuleOptimizer in type(x).__mro__ for x in gc.get_objects()):
        raise RuntimeError(
            f"altopt run: the program is about to step {type(optimizer).__name__}, and has built none of altopt's "
            "optimizers. For a Trainer, give altopt run a --method, or set optim to a name such as galore_adamw_8bit. "
            "In a loop of your own, use optimizer = altopt.prepare(model, lr)"
        )
    os.environ[_HAS_BUILT] = "1"
