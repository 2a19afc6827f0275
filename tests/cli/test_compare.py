import importlib.util
import json
import math
import os
import pickle
import string
import subprocess
import sys
import types
from functools import partial

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb

import altopt
from altopt.cli import compare, jobs, main, plot
from altopt.cli.corpus import NOTHING, Batch
from altopt.cli.method import Method, Section, Setup, Snippet
from altopt.cli.methods import FAMILIES, METHODS, SHORT_LIST, USUAL
from altopt.cli.tiny_model import TinyModel
from altopt.cli.training import Point, Result
from tests.cli import odd_methods
from tests.memory import allocator_peak


@pytest.fixture
def run(run_apart, monkeypatch):
    """Jobs share the tests' process, which is quicker. On a CPU they then have no peak."""
    monkeypatch.setattr(jobs, "_in_new_process", jobs._train_unless_out_of_memory)
    return run_apart


@pytest.fixture
def run_apart(tmp_path):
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


def check_same_start(results, tolerance):
    """The narrow rows start from the same weights, but are scored on their codes."""
    starts = {name: record["curve"][0]["loss"] for name, record in results.items()}
    rounded = [starts.pop(method.name) for method in FAMILIES["narrow"]]
    assert max(starts.values()) - min(starts.values()) < tolerance
    assert all(0 < abs(start / starts["adamw"] - 1) < 5e-3 for start in rounded)


@pytest.mark.gpu
def test_every_method_learns_and_is_in_the_table(run, data, capsys):
    results = run("--methods", "all", "--steps", 4, "--data", data)
    table = capsys.readouterr().out
    assert set(results) == {method.name for method in METHODS}
    for name, record in results.items():
        assert record["held_out_loss"] < record["curve"][0]["loss"], name
        assert record["seconds"] > 2e-3 * record["step_ms"], name
        assert record["step_ms"] > (record["optimizer_ms"] or 0), name
        (row,) = (line for line in table.splitlines() if line.startswith(f"  {name} "))
        assert f"{record['held_out_loss']:.3f}" in row
    check_same_start({name: record for name, record in results.items() if record["section"] != "adapters"}, 1e-5)
    state = {name: record["state_bytes"] for name, record in results.items()}
    assert state["galore-8bit"] < state["adamw-8bit"] < 0.3 * state["adamw"]


def test_names_are_unambiguous_and_summaries_fit():
    names = [method.name for method in METHODS]
    assert len(set(names)) == len(names)
    assert all(len(method.summary) <= 42 for method in METHODS)
    for family, methods in FAMILIES.items():
        assert family not in names or [method.name for method in methods] == [family]


def test_every_row_that_builds_one_of_our_optimizers_leaves_it_to_prepare(monkeypatch):
    prepare, built = altopt.prepare, []
    monkeypatch.setattr(altopt, "prepare", lambda *a, **k: built.append(prepare(*a, **k)) or built[-1])
    for method in (method for method in METHODS if method.section is not Section.LOCAL):
        (optimizer,) = method.prepare(TinyModel(20), Setup(1e-3, 4, pretrained=False)).optimizers
        assert type(optimizer).__module__.startswith("torch.") or optimizer is built[-1], method.name
        assert method.section is Section.ADAPTERS or method.rates == compare.BASELINE.rates
    assert len(built) == 14


def test_every_method_fine_tunes_a_hugging_face_folder(run, data, model_folder):
    results = run("--methods", "all", "--steps", 2, "--data", data, "--model", model_folder)
    assert [name for name, record in results.items() if "error" in record] == []
    assert all(math.isfinite(record["held_out_loss"]) for record in results.values())
    check_same_start(results, 1e-4)


def test_a_result_does_not_depend_on_the_other_methods(run, data):
    adapter = next(method.name for method in METHODS if method.section is Section.ADAPTERS)
    alone = run("--methods", adapter, "--steps", 2, "--data", data, "--device", "cpu")
    together = run("--methods", f"{adapter},adamw", "galore-8bit", "--steps", 2, "--data", data, "--device", "cpu")
    assert list(together) == ["adamw", "galore-8bit", adapter]
    assert together[adapter]["held_out_loss"] == alone[adapter]["held_out_loss"]


def test_the_seed_chooses_the_batches_and_nothing_else(run, data, tmp_path):
    def curve(*seed):
        results = run("--methods", "adamw", "--steps", 1, "--data", data, "--device", "cpu", *seed)
        return [point["loss"] for point in results["adamw"]["curve"]]

    usual, first, other = curve(), curve("--seed", 1), curve("--seed", 0)
    assert usual == first
    assert other[0] == first[0]
    assert other[-1] != first[-1]
    assert json.loads((tmp_path / "results.json").read_text())["seed"] == 0


@pytest.fixture
def only_methods(monkeypatch):
    def offer(**prepares):
        methods = [Method(name, "", prepare) for name, prepare in prepares.items()]
        monkeypatch.setattr(compare, "FAMILIES", {"odd": methods})
        monkeypatch.setattr(compare, "USUAL", [*prepares, "adamw"])
        monkeypatch.setattr(compare, "METHODS", [*methods, compare.BASELINE])

    return offer


def test_a_method_that_refuses_or_diverges_leaves_the_others(run, data, only_methods, capsys, tmp_path):
    only_methods(refuses=odd_methods.refuse, diverges=odd_methods.diverge)
    results = run("--steps", 1, "--data", data, "--plot", tmp_path / "plot.png")
    assert results["refuses"]["error"] == "it has no blocks"
    assert results["diverges"]["held_out_loss"] is None
    assert results["adamw"]["held_out_loss"] > 0
    assert "skipped: it has no blocks" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert main(["compare", "--methods", "refuses"]) == 2


@pytest.mark.gpu
def test_a_method_that_runs_out_of_memory_is_a_row_that_says_so(run_apart, data, only_methods, capsys):
    only_methods(greedy=partial(odd_methods.allocate, 2**60))
    results = run_apart("--steps", 1, "--data", data)
    assert results["greedy"]["error"] == "out of memory"
    assert results["adamw"]["held_out_loss"] > 0
    assert "skipped: out of memory" in capsys.readouterr().out


def test_so_is_one_whose_process_dies(run_apart, data, only_methods):
    only_methods(killed=odd_methods.get_killed, crashes=odd_methods.crash)
    results = run_apart("--steps", 1, "--data", data, "--device", "cpu")
    assert results["killed"]["error"].startswith("out of memory")
    assert results["crashes"]["error"] == "its process failed with exit status 1"
    assert results["adamw"]["held_out_loss"] > 0


@pytest.mark.gpu
def test_the_peak_is_each_jobs_own_and_sees_a_moment(run_apart, data, only_methods):
    """On a CPU the command reports what the system says, so the bounds are hundreds of MB from the values."""
    only_methods(large=partial(odd_methods.allocate, 800_000_000), small=partial(odd_methods.allocate, 1))
    results = run_apart("--steps", 1, "--data", data, "--methods", "odd")
    assert results["small"]["peak_bytes"] < 400e6 < results["large"]["peak_bytes"] < 1600e6


def test_a_job_is_given_no_more_of_a_long_text_than_of_a_short_one(run, data, monkeypatch):
    sizes, in_this_process = [], jobs._in_new_process
    monkeypatch.setattr(
        jobs, "_in_new_process", lambda *job: sizes.append(len(pickle.dumps(job))) or in_this_process(*job)
    )
    for lines in (1_000, 100_000):
        data.write_text("the quick brown fox\n" * lines)
        run("--methods", "adamw", "--steps", 1, "--data", data, "--device", "cpu")
    assert sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize("pretrained", [False, True])
def test_every_method_trains_on_answers_of_different_lengths(run, model_folder, tmp_path, pretrained):
    lines = (json.dumps({"prompt": "q" * (1 + n % 3), "completion": "abcdefgh"[: 3 + n % 5]}) for n in range(40))
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    results = run(
        "--methods", "all", "--steps", 1, "--batch", 4, "--data", path, *["--model", model_folder] * pretrained
    )
    assert [name for name, record in results.items() if record.get("held_out_loss") is None] == []


def test_the_held_out_loss_is_the_models_own_on_the_answers(run, model_folder, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    pairs = [("question"[: 1 + n % 7], "abcdef"[: 1 + n % 4]) for n in range(40)]
    (path := tmp_path / "pairs.jsonl").write_text(
        "\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in pairs)
    )
    results = run("--methods", "adamw", "--steps", 1, "--batch", 3, "--data", path, "--model", model_folder)
    model, tokenizer = (kind.from_pretrained(model_folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    total = count = 0
    for prompt, completion in pairs[9::10]:
        labels = (ids := torch.tensor([tokenizer.encode(f"{prompt}{completion}\n")])).clone()
        labels[:, : -len(completion) - 1] = -100
        total, count = (
            total + model(ids, labels=labels).loss.item() * (len(completion) + 1),
            count + len(completion) + 1,
        )
    assert results["adamw"]["curve"][0]["loss"] == pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize("pretrained", [False, True])
def test_options_reach_the_job(run, data, model_folder, pretrained):
    def trained(*options):
        model = ["--model", model_folder] * pretrained
        return run("--methods", "galore-fp32", "--steps", 1, "--data", data, *model, *options)["galore-fp32"]

    plain, bf16 = trained(), trained("--dtype", "BF16")
    assert bf16["held_out_loss"] != plain["held_out_loss"] == pytest.approx(bf16["held_out_loss"], rel=0.05)
    assert trained("--checkpointing")["held_out_loss"] == pytest.approx(plain["held_out_loss"], rel=1e-5)
    slow = trained("--lr", "1e-9", "--rank", 2)
    assert (slow["lr"], slow["rank"]) == (1e-9, 2)
    assert slow["held_out_loss"] == pytest.approx(slow["curve"][0]["loss"], rel=1e-5)
    assert slow["state_bytes"] < plain["state_bytes"]


def test_checkpointing_and_accumulation_save_memory(run, tmp_path):
    def trained(*options):
        common = "--methods", "adamw", "--steps", 1, "--length", 64, "--device", "cpu"
        return allocator_peak(lambda: run(*common, *options))

    whole = trained("--batch", 32)
    assert trained("--batch", 32, "--checkpointing") < 0.9 * whole
    assert trained("--batch", 8, "--accumulate", 4) < 0.9 * whole
    settings = json.loads((tmp_path / "results.json").read_text())
    assert (settings["batch_size"], settings["sequence_length"], settings["accumulate"]) == (8, 64, 4)


def test_a_step_weighs_every_scored_token_alike_and_clips_the_gradient():
    labels = (ids := torch.randint(20, (4, 8))).clone()
    labels[:2, :6] = NOTHING

    def update(parts, steepness):
        torch.manual_seed(0)
        model = TinyModel(20)
        model.lm_head.weight.data *= steepness
        before = torch.nn.utils.parameters_to_vector(model.parameters())
        pairs = zip(ids.chunk(parts), labels.chunk(parts), strict=True)
        batches = [Batch(part, wanted, int((wanted[:, 1:] != NOTHING).sum())) for part, wanted in pairs]
        Snippet("optimizer = torch.optim.SGD(model.parameters(), {lr})")(model, Setup(1.0)).step(batches)
        return (torch.nn.utils.parameters_to_vector(model.parameters()) - before).detach()

    assert update(1, 100).norm() == pytest.approx(1.0, rel=1e-3)
    torch.testing.assert_close(update(2, 1), update(1, 1))


def test_local_learning_refuses_what_it_would_ignore(run, data):
    for option in ("--accumulate=2", "--checkpointing"):
        results = run("--methods", "adamw", "forward-forward", "--steps", 1, "--data", data, option)
        assert option.partition("=")[0] in results["forward-forward"]["error"]


def test_a_pretrained_model_gets_the_short_list(run, data, model_folder):
    results = run("--steps", 1, "--data", data, "--model", model_folder)
    assert " ".join(results) == "adamw adamw-8bit galore-low-rank galore-muon narrow-4bit lora-adamw lora-scaled"


def test_the_plot_starts_at_step_0_and_hides_none_of_equal_curves():
    curve = [Point(0, 0.0, 4.0), Point(5, 1.5, 3.0), Point(10, 3.0, 2.5)]
    results = [Result(method, curve=curve, peak_bytes=7_000_000) for method in METHODS if method.name in SHORT_LIST]
    figure = plot.draw(results, "model")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = torch.tensor(np.array(canvas.buffer_rgba())[::-1, :, :3] / 255)
    for axes, expected in zip(figure.axes, ([[0, 4], [1.5, 3], [3, 2.5]], [[7, 2.5]]), strict=True):
        left, bottom, right, top = map(int, axes.bbox.extents)
        assert len(axes.lines) == len(results)
        for line in axes.lines:
            assert line.get_xydata().tolist() == expected
            distance = (pixels[bottom:top, left:right] - torch.tensor(to_rgb(line.get_color()))).abs().amax(dim=-1)
            assert (distance < 0.1).sum() >= 4


def test_the_base_install_is_enough(tmp_path):
    extras = ["transformers", "peft", "accelerate", "matplotlib", "triton", "bitsandbytes"]
    # Python imports this as it starts, so the extras are missing in the jobs' processes too.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({extras}))")
    command = [sys.executable, "-m", "altopt", "compare", "--steps", "1", "--device", "cpu"]
    # Beside other tests, more threads would spin waiting for a core.
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.path.dirname(altopt.__path__[0])]),
    }
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert done.returncode == 0, done.stderr
    assert "skipped" not in done.stdout
    assert all(f"  {method.name} " in done.stdout for method in METHODS if method.name in USUAL)


def test_on_a_gpu_a_method_that_fails_is_a_row(monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(jobs, "train", lambda *_, **__: odd_methods.crash(None, None))
    task = types.SimpleNamespace(device=torch.device("cuda"))
    assert jobs.run_job(METHODS[0], task).error == "it failed: a fault of its own"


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
        (b"too few words", "it has 0 sequences of up to 32 tokens, and batches of 16 need at least 160"),
        ("café ".encode("cp1252"), "--encoding cp1252"),
        ("café".encode("utf-16"), "--encoding utf-16"),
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
        ("--plot plot.pgf", "end the name in .png"),
        ("--data text.txt --encoding undefined", "undefined encoding"),
        ("--methods adamw lora-scaled --rank 300", "above the 256 that lora-scaled can take"),
        ("--methods adamw --rank 4", "--rank is for GaLore and LoRA"),
        ("--data text.txt --batch 64", "need at least 640"),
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


def test_a_length_beyond_the_models_gets_one_line(data, model_folder, capsys):
    capsys.readouterr()
    assert "more than the 16 positions" in refusal(capsys, "--model", model_folder, "--data", data, "--length", 17)


@pytest.mark.parametrize(
    ("option", "values", "cause"),
    [
        *((option, ["0", "-3", "1.5"], "at least 1") for option in ("--steps", "--rank", "--batch", "--accumulate")),
        ("--length", ["1", "long"], "at least 2"),
        ("--seed", ["-1", "0.5"], "at least 0"),
        ("--seed", [2**32], "below 2^32"),
        ("--lr", ["0", "-1e-4", "nan", "inf", "0,001"], "a number above 0"),
        ("--dtype", ["fp8", "float16"], "bfloat16"),
    ],
)
def test_a_bad_value_gets_one_line(capsys, option, values, cause):
    for value in values:
        with pytest.raises(SystemExit, match="2"):
            main(["compare", f"{option}={value}"])
        (line,) = capsys.readouterr().err.splitlines()
        assert option in line
        assert cause in line
