"""`altopt plan`, held to the tensors of a real step."""

import pytest
import torch
import transformers as hf

from altopt.cli import counter, main, methods, tracing
from altopt.cli.commands import parser
from altopt.cli.corpus import Batch, summed_loss
from altopt.cli.method import Setup
from altopt.cli.task import checkpointing_method
from tests.memory import allocator_peak

SIZES = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
DEEP = {"num_hidden_layers": 8, "vocab_size": 500, "intermediate_size": 256, "num_key_value_heads": 2}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES, intermediate_size=256),
    "gpt2": hf.GPT2Config(**SIZES, n_positions=64, bos_token_id=0, eos_token_id=0),
    "mixtral": hf.MixtralConfig(**SIZES, intermediate_size=256, num_key_value_heads=2, num_local_experts=4),
    "neox": hf.GPTNeoXConfig(**SIZES, intermediate_size=256),
}
METHODS = {method.name: method for method in methods.PLANNED}
CPU = torch.device("cpu")


@pytest.fixture
def plan(tmp_path, capsys):
    """It is given a folder that has no weights."""

    def run(*arguments, config=CONFIGS["gpt2"], status=0):
        config.save_pretrained(tmp_path)
        assert main(["plan", "--model", str(tmp_path), "--batch", "2", "--length", "64", *arguments]) == status
        return "".join(reversed(capsys.readouterr()))  # The printed lines come last.

    return run


def traced(config, name, accumulate, checkpointing, shortcut=True):
    job = tracing.Job(config, (2, 64), torch.float32, CPU, {})
    return tracing.trace(METHODS[name], Setup(1e-4, 8, True, accumulate, checkpointing), job, shortcut=shortcut)


def real_peak(method, config, accumulate, checkpointing):
    """With the weights. A projection's sixth step is its first refresh beside a whole state."""

    def job():
        model, ids = hf.AutoModelForCausalLM.from_config(config).train(), torch.randint(512, (2, 64))
        if checkpointing:
            getattr(model, checkpointing_method())()
        training = method.prepare(model, Setup(1e-4, 8, True, accumulate, checkpointing))
        for _ in range(6 if any("rank" in group for group in training.optimizers[0].param_groups) else 2):
            training.step([Batch(ids, ids, 126)] * accumulate)

    return allocator_peak(job)


@pytest.mark.parametrize(
    ("family", "name", "accumulate", "checkpointing"),
    [
        *(("llama", name, 1, False) for name in METHODS if name != "qlora"),
        ("mixtral", "adamw", 1, False),
        ("gpt2", "adamw", 2, True),
        ("gpt2", "galore-low-rank", 2, False),
        ("neox", "galore-low-rank", 2, True),
        ("neox", "lora-adamw", 1, True),
    ],
)
def test_the_peak_of_tensors_is_that_of_a_real_run(family, name, accumulate, checkpointing):
    needs = traced(CONFIGS[family], name, accumulate, checkpointing)
    measured = real_peak(METHODS[name], CONFIGS[family], accumulate, checkpointing)
    assert needs.peak - needs.overhead == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("family", "name", "accumulate", "checkpointing"),
    [("llama", "galore-low-rank", 2, True), ("gemma2", "adamw", 1, False), ("bloom", "lora-adamw", 1, False)],
)
def test_skipping_the_inner_blocks_changes_no_figure(family, name, accumulate, checkpointing):
    config = hf.AutoConfig.for_model(family, **SIZES | DEEP)
    whole = traced(config, name, accumulate, checkpointing, shortcut=False)
    assert traced(config, name, accumulate, checkpointing) == pytest.approx(whole, rel=1e-3)


def test_a_deep_model_takes_no_more_operations(monkeypatch):
    monkeypatch.setattr(counter, "_MOST_OPERATIONS", 1500)
    config = hf.LlamaConfig(**SIZES | DEEP | {"num_hidden_layers": 20})
    assert traced(config, "adamw", 1, False).activations > 0
    with pytest.raises(counter.TooManyOperationsError):
        traced(config, "adamw", 1, False, shortcut=False)


def test_a_model_that_loops_over_its_tokens_is_refused(plan, monkeypatch):
    monkeypatch.setattr(counter, "_MOST_OPERATIONS", 1500)
    assert "a shorter --length" in plan("--length", "100000", config=hf.MambaConfig(**SIZES), status=2)


def test_an_initialiser_may_read_values(plan):
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    assert "skipped" not in plan(config=hf.Gemma3Config(text_config=small, vision_config=small))


def test_the_parts_when_the_head_is_as_large_as_the_logits():
    needs = traced(CONFIGS["llama"], "adamw", 2, False)
    weights = 4 * (2 * 512 * 128 + 2 * (4 * 128 * 128 + 3 * 128 * 256) + 5 * 128)
    assert needs[:3] == pytest.approx((weights, weights, 2 * weights), rel=1e-3)
    assert needs.logits == 3 * 4 * 128 * 512
    assert needs.activations > 0


def test_narrow_weights_have_their_floats_on_the_host_and_on_disk():
    needs, sizes = traced(CONFIGS["llama"], "narrow-4bit", 1, False), (4 * 512 * 128, 4 * 128 * 128, 4 * 128 * 256)
    floats = 2 * sizes[0] + 8 * sizes[1] + 6 * sizes[2]
    assert (needs.host, needs.disk) == (floats, 2 * floats + sum(sizes))
    assert needs.weights < 0.3 * floats


def test_weights_that_no_machine_could_hold_are_not_allocated(plan):
    huge = hf.LlamaConfig(**SIZES | {"vocab_size": 1 << 30, "num_hidden_layers": 1}, intermediate_size=256)
    output = plan("--dtype", "bf16", "--budget", "24 GiB", config=huge)
    (row,) = (line.split() for line in output.splitlines() if line.split()[:1] == ["adamw"])
    assert float(row[2]) == pytest.approx(2 * 2 * 128 * 2**30 / 1e9, abs=0.01)
    assert "Nothing fits in 25.7698 GB" in output
    assert "Try --checkpointing" in output


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_lines_for_a_budget_can_be_pasted(plan):
    blocks = plan("--budget", "1gb", "--rank", "4", "--checkpointing").split("\n\n# ")[1:]
    assert {block.partition(":")[0] for block in blocks} == set(METHODS)
    for block in blocks:
        names = {"model": hf.AutoModelForCausalLM.from_config(CONFIGS["gpt2"]).train()}
        exec("import altopt, peft, torch\n# " + block, names)
        model, ids, losses = names["model"], torch.arange(32)[None], []
        for _ in range(3):
            torch.manual_seed(0)
            losses.append(model(ids, labels=ids).loss)
            losses[-1].backward()
            names["optimizer"].step()
            model.zero_grad()
        assert model.is_gradient_checkpointing
        assert losses[-1] < losses[0]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_printed_lines_reach_the_weights_that_compare_does(plan, tmp_path):
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(CONFIGS["gpt2"]).save_pretrained(tmp_path)
    options, ids = parser().parse_args(["compare", "--model", str(tmp_path)]), torch.randint(512, (2, 64))

    def trained(name, lines):
        model, method = hf.AutoModelForCausalLM.from_pretrained(tmp_path), METHODS[name]
        torch.manual_seed(0)
        if lines:
            exec("import altopt, peft, torch\n# " + lines, names := {"model": model})
            (summed_loss(model, ids, ids) / 126).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            names["optimizer"].step()
        else:
            method.prepare(model, method.setup(options, 128)).step([Batch(ids, ids, 126)])
        return model.state_dict()

    blocks = {block.partition(":")[0]: block for block in plan("--budget", "1gb").split("\n\n# ")[1:]}
    assert blocks.keys() == METHODS.keys()
    for name, lines in blocks.items():
        torch.testing.assert_close(trained(name, lines), trained(name, None), rtol=0, atol=0)


def test_set_ups_that_share_a_trace_get_their_own_figures():
    job = tracing.Job(CONFIGS["neox"], (2, 64), torch.float32, CPU, {})
    for name, method in METHODS.items():
        assert tracing.trace(method, Setup(1e-4, 8), job, shortcut=True) == traced(job.config, name, 1, False), name
    assert len(job.passes) == 6


def test_the_lines_for_a_wide_model_hold_no_setting_but_adamws_rate(plan):
    wide = hf.LlamaConfig(**SIZES | {"hidden_size": 512, "num_hidden_layers": 1}, intermediate_size=32)
    assert 'altopt.prepare(model, lr=0.0001, method="galore_adamw_8bit")\n' in plan("--budget", "1GB", config=wide)


def test_only_set_ups_within_the_budget_are_named(plan):
    wide = hf.LlamaConfig(**SIZES | {"hidden_size": 4096, "num_hidden_layers": 1}, intermediate_size=4096)
    fitting = "galore-low-rank, galore-muon, narrow-8bit, narrow-4bit, lora-adamw, qlora"
    assert f"These fit in 1 GB: {fitting}." in plan("--budget", "1GB", config=wide)


@pytest.mark.parametrize("budget", ["24", "0GB", "-1GB", "lots"])
def test_a_budget_needs_a_size_and_a_unit(plan, capsys, budget):
    with pytest.raises(SystemExit, match="2"):
        plan(f"--budget={budget}")
    assert "such as 24GB" in capsys.readouterr().err


def test_what_cannot_be_planned_gets_one_line(plan):
    assert plan("--length", "65", status=2).count("more than the 64 positions") == 1
    assert "cannot trace" in plan(config=hf.ViTConfig(), status=2)
    assert "not a causal language model" in plan(config=hf.ResNetConfig(), status=2)
    dynamic = hf.LlamaConfig(**SIZES, intermediate_size=8, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert "depends on the values" in plan(config=dynamic, status=2)


def test_it_says_which_stack_it_assumed_and_takes_trls_defaults(plan, monkeypatch):
    monkeypatch.setattr("altopt.cli.plan.PLANNED", methods.PLANNED[:1])
    choices = (), ("--stack", "TRL"), ("--stack=trl", "--no-checkpointing", "--no-autocast")
    loop, trl, plain_trl = (" ".join(plan(*each).split()) for each in choices)
    assert "in float32, on cpu, in a plain loop" in loop
    assert "with activation checkpointing, under bf16 autocast, on cpu, in TRL's SFTTrainer" in trl
    assert "in float32, on cpu, in TRL's SFTTrainer" in plain_trl
