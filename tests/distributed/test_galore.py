"""GaLore and 8-bit AdamW under DDP and FSDP2, against one process."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import altopt
from tests.distributed.ranks import run_ranks
from tests.networks import Network, batch, make_optimizer, movement, weights
from tests.training import assert_identical, give_gradients, gradient, parameters, relative_error, through_a_file

FP32_KINDS = ["galore", "galore/reverse_std", "galore/full", "galore/residual"]
KINDS = [*FP32_KINDS, "galore_8bit", "galore_8bit/residual", "adamw_8bit"]
STEADY, ACROSS_A_REFRESH = 4, 7


def wrapped(mode, kind, **network):
    model = Network(**network)
    if mode.startswith("fsdp"):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    optimizer = make_optimizer(model, kind)
    if mode.startswith("ddp"):
        model = DistributedDataParallel(model, bucket_cap_mb=0.01)
    return model, optimizer


def run(model, optimizer, steps, parts=1):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for step in steps:
        for part in range(parts):
            (model(batch(step, rank * parts + part, world * parts)) / parts).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def trajectory(mode, kind, parts=1):
    model, optimizer = wrapped(mode, kind)
    if mode.endswith("in backward"):
        altopt.step_in_backward(optimizer, parts)
    return run(model, optimizer, range(STEADY), parts), run(model, optimizer, range(STEADY, ACROSS_A_REFRESH), parts)


@functools.cache
def alone(kind):
    return trajectory("alone", kind)


def assert_follows_one_process(results, kind):
    for result in results[1:]:
        assert_identical(result, results[0])
    tolerances = (1e-3 if kind in FP32_KINDS else 0.05, 0.05)
    for actual, expected, tolerance in zip(results[0], alone(kind), tolerances, strict=True):
        assert relative_error(movement(actual), movement(expected)) < tolerance


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize(
    ("mode", "kind"),
    [("fsdp", kind) for kind in KINDS] + [("ddp", kind) for kind in ("galore", "galore_8bit/residual", "adamw_8bit")],
)
def test_ranks_agree_and_follow_one_process(mode, kind, world):
    assert_follows_one_process(run_ranks(world, trajectory, mode, kind), kind)


@pytest.mark.parametrize(("kind", "parts"), [("galore", 1), ("galore", 2), ("galore/residual", 1), ("galore_8bit", 2)])
def test_fsdp_steps_during_backward_after_the_reduction(kind, parts):
    assert_follows_one_process(run_ranks(3, trajectory, "fsdp in backward", kind, parts), kind)


def refusals():
    _, optimizer = wrapped("ddp", "galore/residual")
    with pytest.raises(ValueError, match=r"under DDP.*FSDP2"):
        altopt.step_in_backward(optimizer)
    by_columns = dist.tensor.distribute_tensor(torch.ones(4, 4), init_device_mesh("cpu", (2,)), [dist.tensor.Shard(1)])
    with pytest.raises(ValueError, match=r"parameter 0 .* Shard\(0\)"):
        altopt.Muon([torch.nn.Parameter(by_columns)])
    flattened = dist.fsdp.FullyShardedDataParallel(Network(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="flattened by FSDP1"):
        altopt.AdamW8bit(flattened.parameters())


def test_what_cannot_work_is_refused_at_set_up():
    run_ranks(2, refusals)


def sharded(tensor):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return dist.tensor.distribute_tensor(tensor, mesh, [dist.tensor.Shard(0)], src_data_rank=None)


def on_given_gradients(shapes, keys, place=torch.clone):
    params = [torch.nn.Parameter(place(param.detach())) for param in parameters(*shapes, dtype=torch.bfloat16)]
    optimizer = altopt.AdamW8bit([{"params": params, **keys}], min_8bit_size=0)
    for step in range(3):
        for param in params:
            grad = gradient(param.shape, step).bfloat16()
            grad[-1] *= step > 0  # Only the last rank sees that its expert has to wait.
            param.grad = place(grad)
        optimizer.step()
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return weights(torch.nn.ParameterList(params)), sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize(
    ("shapes", "keys"), [([(96, 64), (768,)], {}), ([(96, 64), (3, 64, 32)], {"rank": 8})], ids=["plain", "projected"]
)
def test_shards_on_block_edges_draw_the_same_bits_and_split_the_state(shapes, keys):
    replicated_bytes = 64 * 8 * 4 if keys else 0  # The right basis.
    expected, whole_bytes = on_given_gradients(shapes, keys)
    for actual, own_bytes in run_ranks(3, on_given_gradients, shapes, keys, sharded):
        assert_identical(actual, expected)
        assert own_bytes == pytest.approx(whole_bytes / 3, abs=replicated_bytes)


def test_percentile_clipping_uses_the_whole_tensors_norm():
    arguments = [(20, 33), (33, 20), (5,)], {"rank": 4, "percentile_clipping": 5, "state_bits": 32}
    before = [param.detach().float() for param in parameters(*arguments[0], dtype=torch.bfloat16)]
    actual = run_ranks(2, on_given_gradients, *arguments, sharded)[0][0]
    assert relative_error(movement(actual, before), movement(on_given_gradients(*arguments)[0], before)) < 0.01


@contextlib.contextmanager
def counting(*names):
    """The bytes that each call of these collectives is given to reduce, or gathers."""
    sizes = []

    def counted(name):
        collective = getattr(dist, name)

        def call(*args, **kwargs):
            whole = {"all_reduce": [args[0]], "all_gather": args[0], "reduce_scatter": args[-1]}[name]
            sizes.append(sum(part.nbytes for part in whole))
            return collective(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, **{name: counted(name) for name in names}):
        yield sizes


def fsdp_bytes():
    params = [torch.nn.Parameter(sharded(torch.randn(shape))) for shape in [(256, 512)] * 4 + [(512, 256)]]
    optimizer = altopt.AdamW8bit([{"params": params, "rank": 4}])
    steps = []
    for _ in range(2):
        for param in params:
            param.grad = sharded(torch.randn(param.shape))
        with counting("all_reduce", "all_gather", "reduce_scatter") as sizes:
            optimizer.step()
        steps.append(sizes)
    return steps


def test_a_steady_fsdp_step_exchanges_only_thin_tensors_in_one_bucket():
    refreshing, steady = run_ranks(2, fsdp_bytes)[0]
    low_rank_bytes = 4 * (512 * 4 * 4)
    assert steady == [4 * 256 * 4, low_rank_bytes, low_rank_bytes]  # The right basis, then two halves of an all-reduce.
    assert max(refreshing) == 256 * 512 * 4


def save(mode, kind, folder, steps):
    model, optimizer = wrapped(mode, kind)
    run(model, optimizer, range(steps))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    return run(model, optimizer, range(steps, STEADY)), run(model, optimizer, range(STEADY, ACROSS_A_REFRESH))


def resume(mode, kind, folder, steps):
    model, optimizer = wrapped(mode, kind)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return run(model, optimizer, range(steps, STEADY)), run(model, optimizer, range(STEADY, ACROSS_A_REFRESH))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["galore", "galore/full", "galore_8bit/residual", "adamw_8bit"])
def test_a_checkpoint_of_two_ranks_resumes_on_one_two_and_three(kind, tmp_path):
    saved = run_ranks(2, save, "fsdp", kind, tmp_path, 2)
    assert_follows_one_process(saved, kind)
    assert_follows_one_process([resume("alone", kind, tmp_path, 2)], kind)
    assert_follows_one_process(run_ranks(3, resume, "fsdp", kind, tmp_path, 2), kind)
    if kind in FP32_KINDS:
        assert_identical(run_ranks(2, resume, "fsdp", kind, tmp_path, 2), saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["galore_8bit", "adamw_8bit"])
def test_the_dummy_step_does_no_harm(kind, tmp_path):
    assert_identical(save("alone", kind, tmp_path, 0), alone(kind))
    assert_identical(resume("alone", kind, tmp_path, 0), alone(kind))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_weight_that_has_yet_to_step_does_not_stop_a_resume(tmp_path):
    model, optimizer = wrapped("alone", "galore_8bit")
    model.blocks[0](torch.ones(1, 1, 23)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    assert_identical(resume("alone", "galore_8bit", tmp_path, 1)[0], run(model, optimizer, range(1, STEADY)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_8_bit_codes_are_never_taken_for_fp32_moments(tmp_path):
    save("alone", "galore_8bit", tmp_path, 2)
    with pytest.raises(ValueError, match="saved with coded moments"):
        resume("alone", "galore", tmp_path, 2)


def test_a_real_step_at_rate_zero_counts():
    optimizer = altopt.AdamW8bit(parameters((3,)), lr=0.0)
    give_gradients(optimizer, 0)
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 1


def through_a_state_dict(kind, options):
    model, optimizer = wrapped("fsdp", kind)
    run(model, optimizer, range(2))
    torch.set_default_dtype(torch.bfloat16)
    try:
        model_state, state = through_a_file(get_state_dict(model, optimizer, options=options))
    finally:
        torch.set_default_dtype(torch.float32)
    model, optimizer = wrapped("fsdp", kind)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=state, options=options)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))  # As Accelerate does, and one file a rank.
    return run(model, optimizer, range(2, STEADY)), run(model, optimizer, range(STEADY, ACROSS_A_REFRESH))


@pytest.mark.parametrize("form", ["full_state_dict", "flatten_optimizer_state_dict"])
def test_other_forms_of_the_state_dict_resume_too(form):
    results = run_ranks(3, through_a_state_dict, "galore_8bit", StateDictOptions(**{form: True}))
    assert_follows_one_process(results, "galore_8bit")


def with_a_scaler():
    model, optimizer = wrapped("ddp low-rank", "galore")
    scaler = torch.amp.GradScaler("cpu")
    for step, overflows in [(0, False), (1, False), (2, True), (2, False), (3, False)]:
        factor = torch.inf if overflows and dist.get_rank() == 1 else 1.0
        scaler.scale(factor * model(batch(step, dist.get_rank(), 2))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights(model)


def test_an_overflow_on_one_rank_reaches_every_scaler_through_the_low_rank_hook():
    for result in run_ranks(2, with_a_scaler):
        assert relative_error(movement(result), movement(alone("galore")[0])) < 1e-3
