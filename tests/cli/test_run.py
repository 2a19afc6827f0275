"""`altopt run`. The launchers and TRL's own script are in tests/stacks."""

import os
import py_compile
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest

import altopt
from altopt.cli import main

ROOT = Path(altopt.__file__).parents[1]
RUN = ["-m", "altopt", "run"]
LOOKS_AROUND = """
import sys
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, sorted(globals()))
print(sys.argv, sys.path, sys.flags, sys.stdout.write_through, getattr(sys.modules.get("sitecustomize"), "MINE", None))
print({"torch", "transformers", "numpy"} & set(sys.modules))
sys.exit(7)
"""
SAVES_LATE = """
import atexit, multiprocessing, pickle, threading
class Model: pass
def save(when):
    print(when, len(pickle.dumps(Model())), flush=True)
def outlive():
    threading.main_thread().join()
    save("in a thread")
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=save, args=["in a worker"])
    worker.start(), worker.join()
    atexit.register(save, "at exit")
    threading.Thread(target=outlive).start()
"""
TRAINS = """
import multiprocessing, sys
def train():
    import torch, transformers
    class Model(torch.nn.ModuleDict):
        def forward(self, x):
            return (self.a(self.b(self.c(x))).square().mean(),)
    model = Model({name: torch.nn.Linear(8, 8) for name in "abc"})
    args = transformers.TrainingArguments(optim="sgd", use_cpu=True, max_steps=1, save_strategy="no")
    (trainer := transformers.Trainer(model, args, train_dataset=[{"x": torch.ones(8)}])).train()
    built = trainer.optimizer.optimizer
    ranks = {g["rank"]: [name[0] for name in g["param_names"]] for g in built.param_groups if "rank" in g}
    print(type(built).__name__, ranks)
if __name__ == "__main__":
    print("torch" in sys.modules, flush=True)
    (worker := multiprocessing.get_context("spawn").Process(target=train)).start()
    worker.join()
"""
STEPS = """
import torch
weight = torch.nn.Parameter(torch.ones(2))
weight.grad = torch.ones(2)
def step_sgd():
    try:
        torch.optim.SGD([weight], lr=1).step()
    finally:
        print(weight.tolist())
"""


@pytest.fixture
def python(tmp_path):
    """It runs in a folder of its own, beside a `sitecustomize` of the user's."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 1")

    def run(*arguments, program=None, folders=(tmp_path / "site", ROOT)):
        if program is not None:
            (tmp_path / "program.py").write_text(program)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, check=False)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize(
    "program", ["sub/__main__.py", "-m sub", "-m sub.__main__", "sub", "sub.pyz", "sub.pyc", "link"]
)
def test_the_program_starts_as_under_python_with_nothing_heavy_imported(python, tmp_path, program):
    (tmp_path / "sub").mkdir()
    (source := tmp_path / "sub/__main__.py").write_text(LOOKS_AROUND)
    zipapp.create_archive(tmp_path / "sub")
    py_compile.compile(source, tmp_path / "sub.pyc")
    (tmp_path / "link").symlink_to(source)
    arguments = [*program.split(), "--help", "-m", "a b", "--method", "its own"]
    expected = python(*arguments)
    assert expected[0] == 7
    assert python(*RUN, *arguments) == expected


@pytest.mark.parametrize(("ours", "pythons"), [("-u -O -m", "-u -O"), ("-um", "-u"), ("-P -X utf8 -m", "-P -X utf8")])
def test_the_interpreter_keeps_its_flags(python, ours, pythons):
    expected = python(*pythons.split(), "program.py", program=LOOKS_AROUND, folders=[ROOT])
    assert python(*ours.split(), "altopt", "run", "program.py", folders=[ROOT]) == expected


@pytest.mark.parametrize(
    ("program", "shown"),
    [
        (SAVES_LATE, "at exit"),
        ("def fail(): 1 / 0\nfail()", "ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise SystemExit('no data')", "no data"),
    ],
    ids=["late saves", "error", "syntax", "interrupt", "message"],
)
def test_the_program_ends_as_under_python(python, program, shown):
    status, output, errors = python("program.py", program=program)
    assert shown in output + errors
    assert python(*RUN, "program.py") == (status, output, errors)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *((words, "name the program") for words in ("", "-m", "--optim x", "--method muon", "--method")),
        ("missing.py", "can't open file"),
        ("--method muon --method muon program.py", "each given once"),
        ("--method moon program.py", "'moon'"),
    ],
)
def test_bad_arguments_get_one_line_before_the_program_starts(python, arguments, cause):
    status, output, errors = python(*RUN, *arguments.split(), program="print('ran')")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


@pytest.mark.parametrize(
    ("flags", "cause"), [("--method=muon --options rank=3", "no option 'rank'"), ("--options rank", "key=value")]
)
def test_other_bad_options_end_the_same_way_as_a_bad_method(monkeypatch, capsys, flags, cause):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the program was started"))
    status, (output, errors) = main(["run", *flags.split(), "program.py"]), capsys.readouterr()
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


def test_options_alone_choose_the_default_method_for_any_trainer_even_in_a_spawned_worker(python):
    status, output, errors = python(*RUN, "--options", "rank=3,target_modules=a,b", "program.py", program=TRAINS)
    assert (status, output.splitlines()[0], output.splitlines()[-1]) == (0, "False", "Muon {3: ['a', 'b']}"), errors
    assert "altopt: galore_muon trains" in errors


def test_an_interpreter_that_would_skip_the_swap_is_refused(python):
    launch = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from altopt.cli import main; sys.exit(main())"
    status, output, errors = python("-E", "-c", launch, "run", "program.py", program="print('ran')")
    assert (status, output) == (2, "")
    assert "without -E" in errors


def test_a_worker_that_has_built_none_of_our_optimizers_stops_before_its_first_step(python):
    start = f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {STEPS + 'step_sgd()'!r}]))"
    status, output, errors = python(*RUN, "program.py", program=start)
    assert (status, output) == (1, "[1.0, 1.0]\n")
    assert "about to step SGD, and has built none of altopt's" in errors


def test_another_optimizer_may_step_beside_one_that_the_program_built(python):
    program = STEPS + "import altopt\nours = altopt.AdamW8bit([weight])\nstep_sgd()\ndel ours\nstep_sgd()"
    assert python(*RUN, "program.py", program=program) == (0, "[0.0, 0.0]\n[-1.0, -1.0]\n", "")


def test_a_program_that_imports_altopt_first_gets_the_swap(python):
    program = (
        "import altopt.hf, torch, transformers\n"
        "args = transformers.TrainingArguments(optim='galore_adamw_8bit', optim_args='rank=3', use_cpu=True)\n"
        "built = transformers.Trainer(torch.nn.Linear(8, 8), args).create_optimizer()\n"
        "print(type(built).__name__, *(group['rank'] for group in built.param_groups if 'rank' in group))"
    )
    status, output, errors = python(*RUN, "program.py", program=program)
    assert status == 0, errors
    assert output.splitlines()[-1] == "AdamW8bit 3"
