import importlib.util
import json
import math
import os
import string
import subprocess
import sys

import pytest
import torch

from altopt.cli import compare, main
from altopt.cli.plugins import Method, Section, backpropagation, methods_by_family

EVERY_METHOD = [method for methods in methods_by_family().values() for method in methods]


@pytest.fixture
def run(tmp_path):
    def compared(*arguments):
        path = tmp_path / "results.json"
        assert main(["compare", "--json", str(path), *map(str, arguments)]) == 0
        return {record["method"]: record for record in json.loads(path.read_text())["results"]}

    return compared


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "text.txt"
    # Learnt in a few steps, so that even then writing it backwards is news to the adapters.
    path.write_text(string.ascii_lowercase * 230, encoding="utf-8")
    return path


@pytest.fixture
def model_folder(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel()
    folder = tmp_path / "model"
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    config = GPT2Config(vocab_size=256, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.gpu
def test_every_method_learns_and_is_in_the_table(run, data, capsys):
    results = run("--methods", "all", "--steps", 4, "--data", data)
    table = capsys.readouterr().out
    assert set(results) == {method.name for method in EVERY_METHOD}
    for name, record in results.items():
        assert record["held_out_loss"] < record["curve"][0]["loss"], name
        assert record["step_ms"] > (record["optimizer_ms"] or 0), name
        (row,) = (line for line in table.splitlines() if line.startswith(f"  {name} "))
        assert f"{record['held_out_loss']:.3f}" in row
    full = {record["curve"][0]["loss"] for record in results.values() if record["section"] != "adapters"}
    assert max(full) - min(full) < 1e-5
    state = {name: record["state_bytes"] for name, record in results.items()}
    assert state["galore-8bit"] < state["adamw-8bit"] < 0.3 * state["adamw"]


def test_names_are_unambiguous_and_summaries_fit():
    names = [method.name for method in EVERY_METHOD]
    assert len(set(names)) == len(names)
    assert all(len(method.summary) <= 42 for method in EVERY_METHOD)
    for family, methods in methods_by_family().items():
        assert family not in names or [method.name for method in methods] == [family]


def test_every_method_fine_tunes_a_hugging_face_folder(run, data, model_folder):
    results = run("--methods", "all", "--steps", 2, "--data", data, "--model", model_folder)
    assert [name for name, record in results.items() if "error" in record] == []
    assert all(math.isfinite(record["held_out_loss"]) for record in results.values())
    starts = [record["curve"][0]["loss"] for record in results.values()]
    assert max(starts) - min(starts) < 1e-4


def test_a_result_does_not_depend_on_the_other_methods(run, data):
    adapter = next(method.name for method in EVERY_METHOD if method.section is Section.ADAPTERS)
    alone = run("--methods", adapter, "--steps", 2, "--data", data, "--device", "cpu")
    together = run("--methods", f"{adapter},adamw", "galore-8bit", "--steps", 2, "--data", data, "--device", "cpu")
    assert list(together) == ["adamw", "galore-8bit", adapter]
    assert together[adapter]["curve"] == alone[adapter]["curve"]


def test_a_method_that_refuses_or_diverges_leaves_the_others(run, data, monkeypatch, capsys, tmp_path):
    def refuse(setup):
        raise ValueError("it has no blocks")

    def diverge(setup):
        return backpropagation(setup, torch.optim.SGD(setup.model.parameters(), lr=math.inf))

    families = {"adamw": [compare.BASELINE], "odd": [Method("refuses", "", refuse), Method("diverges", "", diverge)]}
    monkeypatch.setattr(compare, "methods_by_family", lambda: families)
    results = run("--steps", 1, "--data", data, "--plot", tmp_path / "plot.png")
    assert results["refuses"]["error"] == "it has no blocks"
    assert results["diverges"]["held_out_loss"] is None
    assert results["adamw"]["held_out_loss"] > 0
    assert "skipped: it has no blocks" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert main(["compare", "--methods", "refuses"]) == 2


def test_the_base_install_is_enough():
    extras = ["transformers", "peft", "accelerate", "matplotlib", "triton", "bitsandbytes"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({extras})); runpy.run_module('altopt')"
    command = [sys.executable, "-c", code, "compare", "--steps", "1", "--device", "cpu"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # Beside other tests, more would spin waiting for a core.
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=one_thread)
    assert done.returncode == 0, done.stderr
    assert "skipped" not in done.stdout
    assert all(f"  {method.name} " in done.stdout for method in EVERY_METHOD if method.default)


def refusal(capsys, *arguments):
    assert main(["compare", *map(str, arguments)]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    (line,) = printed.err.splitlines()
    return line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"too few words", "too short: it has 13 tokens, and at least 5,120"),
        ("café ".encode("cp1252"), "--encoding cp1252"),
        (b"PK\x03\x04\x00\x00", "not text"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, capsys, content, cause):
    path = tmp_path / "bad.txt"
    if content is not None:
        path.write_bytes(content)
    line = refusal(capsys, "--data", path)
    assert cause in line
    assert str(path) in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--methods galor", "unknown method 'galor'; choose from all, adamw"),
        ("--data .", "Is a directory"),
        ("--data text.txt --encoding klingon", "unknown encoding"),
        ("--encoding cp1252", "none is given"),
        ("--data text.txt --json text.txt", "would be overwritten"),
        ("--json missing/results.json", "cannot write"),
        ("--plot plot.txt", "end the name in .png"),
        ("--model .", "cannot load '.'"),
    ],
)
def test_a_bad_option_gets_one_line_before_any_training(data, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(data.parent)
    assert cause in refusal(capsys, *arguments.split())
    assert list(data.parent.iterdir()) == [data]


@pytest.mark.parametrize(("option", "extra"), [("--plot", "plot"), ("--model", "hf")])
def test_a_missing_extra_gets_one_line(tmp_path, monkeypatch, capsys, option, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert f"pip install 'altopt[{extra}]'" in refusal(capsys, option, tmp_path / "name.png")


@pytest.mark.parametrize("steps", ["0", "-3", "1.5"])
def test_steps_must_be_a_count(capsys, steps):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "--steps", steps])
    assert "at least 1" in capsys.readouterr().err
