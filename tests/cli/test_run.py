"""`altopt run`. The launchers and TRL's own script are in tests/stacks."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments, cwd=ROOT):
    command = [sys.executable, "-m", "altopt", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


@pytest.mark.parametrize("program", [["sub/program.py"], ["-m", "sub.program"]])
def test_the_program_runs_as_under_python_with_nothing_heavy_imported(tmp_path, program):
    (tmp_path / "sub").mkdir()
    text = "import sys\nprint(__name__, __file__, sys.argv[1:], sys.path[0], 'torch' in sys.modules)\nsys.exit(7)"
    (tmp_path / "sub/program.py").write_text(text)
    arguments = [*program, "--help", "-m", "a b"]
    ours = run(*arguments, cwd=tmp_path)
    pythons = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=tmp_path, check=False)
    assert (ours.returncode, ours.stdout) == (7, pythons.stdout)


@pytest.mark.parametrize("arguments", [[], ["-m"], ["missing.py"], ["-m", "missing.module"], ["--optim", "x"]], ids=str)
def test_no_program_gets_one_line(arguments):
    result = run(*arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_a_program_that_builds_none_of_our_optimizers_is_told(tmp_path):
    (tmp_path / "empty.py").touch()
    assert "no Trainer of this process built" in run(tmp_path / "empty.py").stderr


def test_a_program_that_imports_altopt_first_gets_the_swap(tmp_path):
    (tmp_path / "program.py").write_text(
        "import altopt.hf, torch, transformers\n"
        "args = transformers.TrainingArguments(optim='galore_adamw_8bit', optim_args='rank=3', use_cpu=True)\n"
        "transformers.Trainer(torch.nn.Linear(8, 8), args).create_optimizer()"
    )
    result = run(tmp_path / "program.py")
    assert result.returncode == 0, result.stderr
    assert "altopt: built AdamW8bit" in result.stderr
    assert "rank=3" in result.stderr
    assert "no Trainer" not in result.stderr
