"""`altopt plan` where the logits outweigh the model, held to real steps in both stacks and on both devices."""

import gc
from collections import defaultdict

import pytest
import torch
import transformers as hf

from altopt.cli import methods, tracing
from altopt.cli.method import Setup
from altopt.cli.task import checkpointing_method
from altopt.head import chunks
from tests import fake_gpu
from tests.memory import allocator_peak

METHODS = {method.name: method for method in methods.PLANNED}
SIZES = {"hidden_size": 144, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE, SETUP = (2, 64), Setup(1e-4, 16, checkpointing=True)


def peak_of(work, device):
    if device.type == "cpu":
        return allocator_peak(work)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def real_peak(name, job):
    """Of a first step, a steady one and a refresh, with the weights."""
    if job.in_trl:
        pytest.importorskip("trl", "1.20", "an older TRL has another head")
        add_fused_lm_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head

    def whole_job():
        model = hf.AutoModelForCausalLM.from_config(job.config).to(job.device).train()
        getattr(model, checkpointing_method())()
        if job.in_trl:
            add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        (optimizer,), ids = METHODS[name].prepare(model, SETUP).optimizers, torch.randint(512, SHAPE, device=job.device)
        for group in (group for group in optimizer.param_groups if "rank" in group):
            group["update_proj_gap"] = 2
        for _ in range(3):
            with torch.autocast(job.device.type, torch.bfloat16, enabled=job.autocast):
                loss = model(ids, labels=ids, **{"fused_lm_head": True} if job.in_trl else {}).loss
            loss.backward(), optimizer.step(), optimizer.zero_grad()

    return peak_of(whole_job, job.device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(needs=1))])
@pytest.mark.parametrize(
    ("name", "traits"),
    [
        ("galore-muon", "tied"),
        ("galore-muon", "trl chunks"),
        ("galore-muon", "trl tied autocast"),
        ("narrow-4bit", "trl tied autocast"),
        ("adamw-8bit", "chunks"),
        ("lora-adamw", "tied"),
        ("lora-adamw", "trl tied"),
        ("adamw", "trl"),
    ],
)
def test_the_peak_of_tensors_is_that_of_a_real_run(name, traits, device, monkeypatch):
    if "trl" in traits and fake_gpu.is_active():  # These work in place, and Triton's interpreter cannot run them.
        for kernel in ("_forward_kernel", "_backward_kernel"):
            idle = defaultdict(lambda: lambda *_, **__: None)
            monkeypatch.setattr(pytest.importorskip("trl.kernels.chunked_logprob"), kernel, idle)
    if "chunks" in traits:
        monkeypatch.setattr(chunks, "_CHUNK_VALUES", 1 << 20)
    config = hf.LlamaConfig(vocab_size=32768, tie_word_embeddings="tied" in traits, use_cache=False, **SIZES)
    job = tracing.Job(config, SHAPE, torch.float32, torch.device(device), {}, "trl" in traits, "autocast" in traits)
    needs = tracing.trace(METHODS[name], SETUP, job, shortcut=True)
    assert needs.peak - needs.overhead == pytest.approx(real_peak(name, job), rel=0.1)


def test_qloras_weights_are_those_that_bitsandbytes_loads(tmp_path):
    pytest.importorskip("bitsandbytes")
    config = hf.LlamaConfig(vocab_size=64, **SIZES | {"hidden_size": 512})
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")
    METHODS["qlora"].prepare(model, SETUP)
    needs = tracing.trace(
        METHODS["qlora"], SETUP, tracing.Job(config, SHAPE, torch.float32, model.device, {}), shortcut=True
    )
    assert needs.weights == pytest.approx(sum(each.nbytes for each in model.state_dict().values()), rel=0.02)
