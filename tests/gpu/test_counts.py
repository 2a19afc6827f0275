"""What a steady step asks of the host after its forward pass: in the backward pass, clipping and the update."""

import contextlib
from functools import partial

import pytest
import torch

from tests import fake_gpu
from tests.gpu import jobs
from tests.hf.trainers import llama
from tests.local.models import each_method, make, nano, padded
from tests.variants import on
from tests.vcas.conftest import _sampling_is_free  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")
NEVER = 10**9
CASES = {  # Each set-up, and the most launches that it may add to fused AdamW's, which are about 200.
    "8-bit AdamW": (jobs.adamw_8bit, {"triton": 5, "cuda": 5}),
    "GaLore": (partial(jobs.galore, gap=NEVER), {"triton": 6, "cuda": 35}),
    "residual": (partial(jobs.galore, gap=NEVER, residual=True), {"triton": 12, "cuda": 55}),
    "low-rank": (partial(jobs.low_rank, gap=NEVER), {"triton": 70, "cuda": 85}),
    "Muon": (jobs.muon, {"triton": 130, "cuda": 130}),
    "scaled LoRA": (jobs.scaled_lora, {"triton": 10, "cuda": 5}),
    "VCAS": (jobs.vcas, {"triton": 85, "cuda": 85}),
}


def finish_without_waiting(job, step):
    """Raises if the host waits after the forward pass. Returns the launches there, which a real GPU leaves at 0."""
    loss = job.forward(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with fake_gpu.counting() if fake_gpu.is_active() else contextlib.nullcontext(fake_gpu.Counts()) as counts:
            job.finish(loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return counts.launches


@pytest.mark.gpu(needs=1)
@on("triton", "cuda")
@pytest.mark.parametrize("name", CASES)
def test_a_steady_step_never_waits_and_launches_little(variant, name):
    set_up, most_added = CASES[name]
    ours = jobs.job_on("cuda", set_up, variant.name)
    baseline = jobs.Job(jobs.fused_adamw, llama("scaled" if set_up is jobs.scaled_lora else "").cuda())
    ours.run(range(2)), baseline.run(range(2))
    assert finish_without_waiting(ours, 2) - finish_without_waiting(baseline, 2) <= most_added[variant.name]


@pytest.mark.gpu(needs=1)
@pytest.mark.usefixtures("_sampling_is_free")
def test_adaptive_vcas_waits_neither_for_its_variances_nor_for_its_rows():
    """A draw of samples, which would cost one wait, is ruled out."""
    job = jobs.job_on("cuda", partial(jobs.vcas, adaptive=True))
    job.parts[1].args.act_var_tau = 0
    for step in range(4):
        finish_without_waiting(job, step)
    assert job.parts[1].logs()["w_var"] > 0


@pytest.mark.gpu(fake="a real one counts no launches")
@each_method
def test_a_step_of_local_learning_waits_only_for_the_loss_that_it_returns(kind):
    method, batch = make(kind, nano().cuda()), {key: value.cuda() for key, value in padded().items()}
    method.step(batch)
    with fake_gpu.counting() as counts:
        method.step(batch)
    assert counts.syncs == 1
    assert counts.launches <= 400
