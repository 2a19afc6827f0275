"""The README's snippets and the docstrings' examples run, and the manual's links lead somewhere."""

import doctest
import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import Trainer

import altopt
from tests.hf.trainers import DATA, ROWS, arguments, llama, weights

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")
WITH_EXAMPLES = [path for path in sorted((ROOT / "altopt").rglob("*.py")) if ">>> " in path.read_text("utf-8")]
SCRIPT = """
import sys, transformers
from tests.hf.trainers import DATA, arguments, llama
trainer = transformers.Trainer(llama(), arguments(sys.argv[1], max_steps=1), train_dataset=DATA)
trainer.train()
print(type(trainer.optimizer.optimizer).__module__)
"""


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.stem)
def test_a_docstrings_examples_run(path):
    failed, attempted = doctest.testmod(importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)))
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("snippet", re.findall(r"```python\n(.*?)```", README, re.DOTALL), ids=["a loop", "a Trainer"])
def test_a_snippet_of_the_readme_trains_every_weight(snippet, tmp_path):
    trainer = Trainer(model := llama(), arguments(tmp_path, max_steps=2), train_dataset=DATA)
    names = {"altopt": altopt, "model": model, "trainer": trainer, "batches": [{"input_ids": ROWS, "labels": ROWS}] * 2}
    exec(snippet, names | {"device": "cpu"})
    assert not any(map(torch.equal, model.parameters(), llama().parameters()))
    assert weights(model).isfinite().all()


def test_the_trainers_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/trainer.py"))
    assert re.search(r"projected: .*train_loss", capsys.readouterr().out, re.DOTALL)


def test_the_readmes_command_gives_an_unchanged_script_our_optimizer(tmp_path):
    [command] = re.findall(r"^altopt run .*train\.py", README, re.MULTILINE)
    (script := tmp_path / "train.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})" + SCRIPT)
    words = [sys.executable, "-m", *shlex.split(command)[:-1], script, tmp_path]
    output = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True)
    assert output.stdout.splitlines()[-1].startswith("altopt.")
    assert re.search("tensors are narrow.*low_rank_backward is on", output.stderr)


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
