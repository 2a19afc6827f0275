"""Narrow weights beside QLoRA: one layer, whole jobs, and `altopt plan` at Llama-3-8B's widths."""

import copy
import statistics
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

import altopt
from altopt.cli import methods
from altopt.cli.method import Setup
from altopt.cli.task import checkpointing_method
from altopt.cli.tracing import Job, trace
from altopt.kernels.backends import select_backend
from altopt.kernels.narrow.spec import BITS, Codes, decode, encode
from benchmarks.gpu_training import RATE, add_adapters, measure, record
from tests import fake_gpu


@pytest.mark.parametrize(("inputs", "outputs", "tokens"), [(576, 1536, 1024), (4096, 4096, 256)])
def test_a_layer_beside_bitsandbytes(side_by_side, toy, inputs, outputs, tokens):
    """Both passes, with no weight's gradient. The pending update has rank 64; theirs has no adapter."""
    bitsandbytes = pytest.importorskip("bitsandbytes")
    inputs, outputs, tokens = (128, 192, 8) if toy else (inputs, outputs, tokens)
    plain, x, pull = nn.Linear(inputs, outputs, False), torch.randn(tokens, inputs), torch.randn(tokens, outputs)
    theirs = bitsandbytes.nn.Linear4bit(inputs, outputs, False, torch.float32, quant_type="nf4")
    theirs.load_state_dict(plain.state_dict())
    optimizer = altopt.prepare(ours := copy.deepcopy(plain), 1e-4, weight_bits=4, target_modules=["weight"])
    ours(x).backward(pull)
    optimizer.step()
    layers = {"4 bits and an update": ours, "4 bits": altopt.quantize(nn.ModuleDict({"up": copy.deepcopy(plain)})).up}
    layers |= {"Linear4bit": theirs.to("cpu"), "float": plain}
    for layer in layers.values():
        layer.requires_grad_(False)
    x.requires_grad_()
    side_by_side.time({name: lambda at=at: torch.autograd.grad(at(x), x, pull) for name, at in layers.items()})


def test_trl_peaks(side_by_side, toy):
    if toy:
        pytest.skip("it needs the real model")
    jobs = pytest.importorskip("benchmarks.trl_jobs")
    with ExitStack() as undo:
        running = {name: jobs.Process(undo, name, jobs.long_rows(), 1) for name in (jobs.NARROW, jobs.OURS, jobs.QLORA)}
        side_by_side.time({name: job.step for name, job in running.items()}, seconds=0, least_rounds=jobs.STEADY_STEPS)
        narrow, floats, qlora = last = [job.step() for job in running.values()]
    for name, step in zip(running, last, strict=True):
        side_by_side.figure(f"peak, MB: {name}", step.peak)
        side_by_side.figure(f"the same after loading: {name}", step.peak_after_loading)
    side_by_side.bar("peak / QLoRA's", narrow.peak / qlora.peak, at_most=0.65)
    side_by_side.bar("MB saved, loading aside", floats.peak_after_loading - narrow.peak_after_loading, at_least=350)
    side_by_side.bar("plan / peak", jobs.planned(jobs.NARROW) / narrow.peak_after_loading, at_least=0.9, at_most=1.1)


def test_trl_thirty_steps(side_by_side, toy):
    """They have the default schedule, and so four merges."""
    if toy:
        pytest.skip("it needs the real model")
    jobs = pytest.importorskip("benchmarks.trl_jobs")
    with ExitStack() as undo:
        running = {
            name: jobs.Process(undo, name, jobs.long_rows(), 1, 30, "auto") for name in (jobs.NARROW, jobs.QLORA)
        }
        side_by_side.time({name: job.step for name, job in running.items()}, seconds=0, least_rounds=29)
    totals = [sum(step.cpu_seconds for step in job.steps) for job in running.values()]
    for (name, job), total in zip(running.items(), totals, strict=True):
        side_by_side.figure(f"CPU seconds: {name}", total)
        side_by_side.figure(f"peak, MB: {name}", job.steps[-1].peak)
    side_by_side.bar("time / QLoRA's", totals[0] / totals[1], at_most=1.0)


def llama_3(layers, toy):
    words, width, inner, heads = (4096, 256, 896, 8) if toy else (128256, 4096, 14336, 32)
    sizes = {"vocab_size": words, "hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    return LlamaConfig(num_hidden_layers=layers, num_key_value_heads=heads // 4, use_cache=False, **sizes)


def planned_on_a_gpu(config, tokens, name="narrow-4bit"):
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU, and the fake one will do")
    row, setup = next(row for row in methods.PLANNED if row.name == name), Setup(1e-4, 64, checkpointing=True)
    job = Job(config, (1, tokens), torch.bfloat16, torch.device("cuda", 0), {})
    return trace(row, setup._replace(rank=16 if name == "qlora" else 64), job, shortcut=True)


def test_plan_for_llama_3_8b(side_by_side, toy, monkeypatch):
    """The fake GPU has only the attention that forms every score. The CPU's fused one has a real GPU's memory."""

    def fused(query, key, value, is_causal=False, scale=None, **_):
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return attend(query, key, value, is_causal=is_causal, scale=scale)[0]

    config = llama_3(32, toy)
    side_by_side.time({"the plan": lambda: planned_on_a_gpu(config, 2048)}, seconds=0, least_rounds=1, warmup=0)
    if fake_gpu.is_active():
        side_by_side.figure("GiB, with unfused attention", planned_on_a_gpu(config, 2048).peak / 2**30)
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", fused)
    for name in ("narrow-8bit", "galore-muon", "qlora"):
        side_by_side.figure(f"GiB: {name}", planned_on_a_gpu(config, 2048, name).peak / 2**30)
    side_by_side.bar("GiB: narrow-4bit", planned_on_a_gpu(config, 2048).peak / 2**30, at_most=8)


@pytest.mark.parametrize("layers", [1, 2])
def test_plan_at_llama_3s_widths(side_by_side, toy, layers):
    """Two steps on 16 tokens, both of which refresh; the second merges."""
    needs, device = planned_on_a_gpu(config := llama_3(layers, toy), 16), torch.device("cuda", 0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        # Tiling a small random block is far faster than drawing a billion values.
        tensor.data.view(-1, tensor.shape[-1]).copy_(_tiled(tensor.numel()).view(-1, tensor.shape[-1]))
    getattr(model.train(), checkpointing_method())()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optimizer, ids = (
        altopt.prepare(model, 1e-4, weight_bits=4, update_proj_gap=1),
        torch.randint(config.vocab_size, (1, 16)),
    )
    model.to(device)

    def step():
        model(ids.to(device), labels=ids.to(device)).loss.backward()
        optimizer.step(), optimizer.zero_grad()

    side_by_side.time({"a step that refreshes and merges": step}, seconds=0, least_rounds=1)
    side_by_side.figure("peak, GB", (peak := torch.cuda.max_memory_allocated() - before) / 1e9)
    side_by_side.bar("plan / peak", (needs.peak - needs.overhead) / peak, at_least=0.9, at_most=1.1)


def _tiled(count):
    block = (0.02 * torch.randn(1_000_003)).bfloat16()
    return block.repeat(-(-count // len(block)))[:count]


@pytest.mark.gpu(stage="values")
@pytest.mark.parametrize("bits", BITS)
def test_codes_agree_with_the_oracle(side_by_side, toy, device, backend, bits):
    values = torch.randn((40, 200) if toy else (14336, 4096), dtype=torch.bfloat16, device=device)
    results = []
    for each in (select_backend("reference", device), select_backend(backend, device)):
        encode(each, values, codes := Codes.empty(*values.shape, bits, values.dtype, device))
        decode(each, codes, 1.0, decoded := torch.empty_like(values))
        results.append(decoded)
    assert (results[0] != results[1]).float().mean() < 1e-5  # A fused multiply and add may break a tie otherwise.
    timed = {"decode": lambda: decode(each, codes, 1.0, decoded), "copy": lambda: decoded.copy_(values)}
    side_by_side.time(timed, seconds=0.1, device=device)


@pytest.mark.gpu(stage="recommended")
def test_time_over_loras(side_by_side, record_property, toy, device):
    """The 1.1B Llama on 8,192 tokens. The steps are steady ones, and then one that refreshes and merges."""
    warmup, steps = (1, 3) if toy else (4, 10)
    options = {"weight_bits": 4, "update_proj_gap": warmup + steps - 1, "rank": 8 if toy else 64}

    def lora(model):
        trained = [param for param in add_adapters(model).parameters() if param.requires_grad]
        return torch.optim.AdamW(trained, RATE, fused=True)

    builders = {"4 bits": lambda model: altopt.prepare(model, RATE, **options), "LoRA": lora}
    costs = {name: measure(build, toy, device, tokens=8192, steps=steps, clip=True) for name, build in builders.items()}
    for name, cost in costs.items():
        record(record_property, name, cost)
    record_property("ms with a merge: 4 bits", 1e3 * costs["4 bits"].seconds[-1])
    ours, theirs = (statistics.median(cost.seconds) for cost in costs.values())
    side_by_side.bar("a steady step / LoRA's", ours / theirs, at_most=1.15)
