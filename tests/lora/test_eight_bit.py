"""`state_bits=8` in the LoRA optimizers."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import altopt
from tests.distributed.ranks import run_ranks
from tests.networks import Network, batch, movement, weights
from tests.training import (
    assert_identical,
    parameters,
    params_of,
    relative_error,
    through_a_file,
    train,
)
from tests.variants import each_backend

NAMES = "linear.lora_A", "linear.lora_B", "experts.lora_A", "experts.lora_B", "head.weight"
each_class = pytest.mark.parametrize("cls", [altopt.ScaledAdamW, altopt.lora.AdamW])


def build(cls, bits, device="cpu", **options):
    params = parameters((8, 512), (600, 8), (2, 4, 520), (2, 520, 4), (70, 70), device=device, size=0.2)
    return cls(zip(NAMES, params, strict=True), 1e-3, correct_bias=True, state_bits=bits, **options)


def run(optimizer, steps):
    before = [param.detach().clone() for param in params_of(optimizer)]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in params_of(optimizer):
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()
    return [(param.detach() - old).cpu() for param, old in zip(params_of(optimizer), before, strict=True)]


@each_class
def test_every_moment_is_a_byte_and_follows_fp32(cls):
    optimizer = build(cls, 8)
    assert relative_error(run(optimizer, range(20)), run(build(cls, 32), range(20))) < 0.05
    assert {state[key].dtype for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")} == {
        torch.uint8
    }


@each_backend
def test_backends_agree(variant):
    ours = build(altopt.ScaledAdamW, 8, variant.device, backend=variant.name)
    assert relative_error(run(ours, range(2)), run(build(altopt.ScaledAdamW, 8, backend="cpp"), range(2))) < 2e-3


@each_class
@pytest.mark.parametrize("widths", [(8, 8), (8, 32), (32, 8)], ids=str)
def test_either_width_loads_either_and_the_same_resumes_exactly(cls, widths):
    old, new = (build(cls, bits) for bits in widths)
    run(old, range(3))
    for ours, theirs in zip(params_of(new), params_of(old), strict=True):
        ours.data.copy_(theirs)
    new.load_state_dict(through_a_file(old.state_dict()))
    assert relative_error(run(new, range(3, 6)), run(old, range(3, 6))) <= (0 if widths == (8, 8) else 0.05)


@each_class
def test_an_idle_expert_rests_and_reset_state_starts_again(cls):
    optimizer = build(cls, 8)
    run(optimizer, range(2))
    a, b = params_of(optimizer)[2:4]
    before = a[1].detach().clone()
    a.grad[1], b.grad[1] = 0, 0
    optimizer.step()
    assert torch.equal(a[1], before)
    assert optimizer.state[a]["step"].tolist() == [3, 2]
    optimizer.reset_state()
    fresh = build(cls, 8)
    for ours, theirs in zip(params_of(fresh), params_of(optimizer), strict=True):
        ours.data.copy_(theirs)
    assert_identical(run(optimizer, range(2)), run(fresh, range(2)))


def test_the_default_width_adds_no_key_to_a_checkpoint():
    assert "state_bits" not in build(altopt.ScaledAdamW, 32).state_dict()["param_groups"][0]
    with pytest.raises(ValueError, match="state_bits must be one of 8, 32"):
        build(altopt.ScaledAdamW, 4)


def test_only_tensors_in_no_pair_are_clipped():
    a, b, bias = parameters((4, 20), (12, 4), (7,))
    groups = [{"params": [a, b]}, {"params": [bias], "percentile_clipping": 50}]
    train(optimizer := altopt.ScaledAdamW(groups), 1)
    assert optimizer.state[bias]["grad_norms"][0] > 0
    optimizer.param_groups[0]["percentile_clipping"] = 50
    with pytest.raises(ValueError, match="percentile_clipping are not offered for a pair"):
        optimizer.step()


def half_a_run(folder, saves):
    model = Network(depth=1)
    altopt.add_moe_lora(model, ["up"], num_experts=3, rank=4)
    altopt.add_moe_lora(model, ["down"], num_experts=1, top_k=1, rank=5)
    if torch.distributed.is_initialized():
        fully_shard(model)
    groups = [group | {"min_8bit_size": 10} for group in altopt.lora_param_groups(model)]
    optimizer = altopt.ScaledAdamW(groups, 1e-2, optimizer_reg=1e-2, state_bits=8)
    for step in range(4):
        if step == 2:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
            before = weights(model)
        if saves or step >= 2:
            model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return movement(weights(model), before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_shards_follow_one_process_and_reshard(tmp_path):
    expected = half_a_run(tmp_path / "one", True)
    assert relative_error(run_ranks(2, half_a_run, tmp_path / "two", True)[0], expected) < 0.05
    assert relative_error(run_ranks(3, half_a_run, tmp_path / "two", False)[0], expected) < 0.05
