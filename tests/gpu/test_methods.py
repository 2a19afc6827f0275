"""Whole jobs in a loop of the user's own: on one GPU, spread over two, and on two ranks."""

import pytest
import torch
from accelerate import Accelerator, dispatch_model
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from tests.distributed.ranks import run_gpu_ranks
from tests.gpu import jobs
from tests.hf.trainers import llama
from tests.local import models as local
from tests.training import assert_identical, relative_error, through_a_file

pytestmark = pytest.mark.gpu(needs=1)
two_gpus = pytest.mark.gpu(needs=2)
STEPS = range(5)  # The fourth refreshes.
each_optimizer = pytest.mark.parametrize("set_up", [jobs.low_rank, jobs.muon])


@each_optimizer
def test_a_gpu_makes_the_cpus_update(set_up, monkeypatch):
    if set_up is jobs.low_rank:  # In a refresh, a GPU's clipping also sees the directions that the step then drops.
        monkeypatch.setattr(jobs.Job, "largest_norm", float("inf"))
    found, expected = (jobs.job_on(device, set_up).run(STEPS) for device in ("cuda", "cpu"))
    assert relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("set_up", [jobs.low_rank, jobs.muon, jobs.vcas])
@pytest.mark.parametrize("stop", [2, 3])
def test_a_resumed_job_continues_bit_for_bit(set_up, stop):
    whole, resumed = (jobs.job_on("cuda", set_up) for _ in range(2))
    whole.run(STEPS[:stop])
    resumed.load_state_dict(through_a_file(whole.state_dict()))
    assert_identical(resumed.run(STEPS[stop:]), whole.run(STEPS[stop:]))


@two_gpus
@each_optimizer
def test_a_model_spread_over_two_gpus_makes_the_update_of_one(set_up):
    first, second = ("embed_tokens", "rotary_emb", "layers.0"), ("layers.1", "norm")
    device_map = {f"model.{name}": gpu for gpu, names in enumerate((first, second)) for name in names} | {"lm_head": 1}
    spread = jobs.Job(set_up, dispatch_model(llama(), device_map))
    assert {param.device.index for param in spread.model.parameters()} == {0, 1}
    assert relative_error(spread.run(STEPS), jobs.job_on("cuda", set_up).run(STEPS)) < 1e-3


class Products(TorchDispatchMode):
    """Notes the shape of each matrix product."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if "mm" in operator.__name__:
            self.shapes.add(tuple(result.shape[-2:]))
        return result


def _train_sharded(set_up, offload):
    """The update, and whether a steady backward pass multiplied out a gradient of the widest matrices."""
    model = llama()
    for module in [*model.model.layers, model]:
        fully_shard(module, **{"offload_policy": CPUOffloadPolicy()} if offload else {})
    job = jobs.Job(set_up, model)
    job.run(STEPS[:2])
    loss = job.forward(2)
    with Products() as products:
        loss.backward()
    job.optimizer.zero_grad()
    return job.run(STEPS[2:]), not products.shapes.isdisjoint([(48, 32), (32, 48)])


@two_gpus
@pytest.mark.parametrize("offload", [False, True], ids=["plain", "cpu offload"])
@each_optimizer
def test_fsdp2_makes_the_update_of_one_gpu_and_the_low_rank_pass_no_whole_gradient(set_up, offload):
    expected = jobs.job_on("cuda", set_up).run(STEPS)
    for update, formed_a_whole_gradient in run_gpu_ranks(_train_sharded, set_up, offload, cpu_too=offload):
        assert relative_error(update, expected) < 1e-3
        assert formed_a_whole_gradient == (set_up is jobs.muon)


def _local_method(kind, device, accelerator=None):
    torch.manual_seed(0)
    method = local.make(kind, local.nano(tied=True).to(device))
    method.set_accelerator(accelerator)
    return method


@pytest.mark.parametrize("kind", ["mlp", "label", "head"])
def test_synthetic_gradients_have_the_cpus_losses(kind):
    """Forward-Forward cannot: it draws its negative examples on the device."""
    on_gpu, on_cpu = (_local_method(kind, device) for device in ("cuda", "cpu"))
    for step in STEPS:
        assert on_gpu.step(local.padded(step)) == pytest.approx(on_cpu.step(local.padded(step)), rel=1e-3)


def _resume_local_learning(kind, precision):
    """The weights of a whole run, and of one that was resumed. Each rank has its own batches."""
    try:
        accelerator = Accelerator(mixed_precision=precision)
        whole, resumed = (_local_method(kind, "cpu", accelerator) for _ in range(2))
        batches = [local.padded(2 * step + accelerator.process_index) for step in STEPS]
        for batch in batches[:2]:
            whole.step(batch)
        saved = through_a_file([whole.model.state_dict(), whole.state_dict()])
        for batch in batches[2:]:
            whole.step(batch)
        resumed.model.load_state_dict(saved[0])  # Only now, since both methods use the accelerator's loss scale.
        resumed.load_state_dict(saved[1])
        for batch in batches[2:]:
            resumed.step(batch)
        assert local.changed(whole.model.cpu(), saved[0])
        return local.weights(whole.model), local.weights(resumed.model.cpu())
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@local.both_methods
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_local_learning_resumes_bit_for_bit(kind, precision):
    assert_identical(*_resume_local_learning(kind, precision))


@two_gpus
@local.both_methods
def test_two_replicas_of_local_learning_agree_and_resume_bit_for_bit(kind):
    (whole, resumed), other_rank = run_gpu_ranks(_resume_local_learning, kind, "fp16")
    assert_identical([resumed, *other_rank], [whole] * 3)
