"""The LoRA step on every backend, against fp64."""

import pytest
import torch

import altopt
from altopt.kernels.backends import select_backend
from altopt.kernels.codec import TOP, decode
from altopt.kernels.lora.spec import Factor, PairJob, PairShape, step_pairs
from altopt.kernels.moments.spec import ConvertJob, Moments, decode_moments, encode_moments
from altopt.kernels.random import Seed
from altopt.kernels.update import Move
from tests.lora.oracle import Oracle, copies, error, give_gradients, make_pair, same
from tests.variants import compiled, each_backend, on

BETAS = (0.9, 0.999)
MOVE = Move(0.1, 1.0, True)


def follow_oracles(optimizer, pairs, oracles, steps, tolerance=1e-4):
    starts = [list(oracle.factors) for oracle in oracles]
    for _ in range(steps):
        for pair, oracle in zip(pairs, oracles, strict=True):
            give_gradients(pair)
            oracle.step(*(factor.grad for factor in pair))
        optimizer.step()
    for pair, oracle, start in zip(pairs, oracles, starts, strict=True):
        for factor, expected, before in zip(pair, oracle.factors, start, strict=True):
            if factor.requires_grad:
                assert error(factor.cpu() - before, expected - before) < tolerance
            else:
                assert torch.equal(factor.cpu().double(), before)


@pytest.mark.parametrize("simultaneous", [False, True])
def test_adamw_at_mixed_ranks_and_odd_sizes(variant, simultaneous):
    shapes = [(1, 5, 3), (5, 1030, 9), (12, 33, 300), (20, 21, 45)]
    pairs = [make_pair(*shape, device=variant.device) for shape in shapes]
    options = {"eps": 1e-3, "correct_bias": simultaneous, "simultaneous": simultaneous}
    flat = [factor for pair in pairs for factor in pair]
    optimizer = altopt.ScaledAdamW(flat, 0.01, optimizer_reg=1e-3, weight_decay=0.5, backend=variant.name, **options)
    follow_oracles(optimizer, pairs, [Oracle(*pair, 0.01, 1e-3, BETAS, decay=0.5, **options) for pair in pairs], 2)


@pytest.mark.parametrize("rank", [2, 8, 16, 33, 64, 100, 256])
def test_sgd_at_each_size_of_rank(variant, rank):
    if variant.name == "triton" and variant.device.type == "cpu":
        rank = {64: 48, 100: 65, 256: 129}.get(rank, rank)  # The same kernels as at those ranks, in far fewer turns.
    pair = make_pair(rank, rank + 41, rank + 18, device=variant.device)
    pair[0].requires_grad_(rank < 40 or variant.name in ("reference", "cpp") or variant.device.type == "cuda")
    optimizer = altopt.SGDr(pair, 0.1, weight_decay=0.1, backend=variant.name)
    follow_oracles(optimizer, [pair], [Oracle(*pair, 0.1, decay=0.1)], 1, 1e-6)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_factor_still_preconditions(variant, frozen):
    pair = make_pair(4, device=variant.device)
    pair[frozen].requires_grad_(False)
    optimizer = altopt.AdamWr(pair, 0.01, backend=variant.name)
    follow_oracles(optimizer, [pair], [Oracle(*pair, 0.01, betas=BETAS)], 2)
    assert pair[frozen] not in optimizer.state


def test_first_steps_from_a_zero_b(variant):
    """One token makes B nearly rank one, and A's gradient lies almost wholly along it."""
    a, b = pair = make_pair(16, 96, 200, b_scale=0.0, device=variant.device)
    optimizer = altopt.AdamWr(pair, 0.01, betas=(0.0, 0.999), backend=variant.name)
    x, target = torch.randn(96, 1).to(a), torch.randn(200, 1).to(a)
    worst_condition = 0
    for _ in range(4):
        optimizer.zero_grad()
        (b @ a @ x - target).square().sum().backward()
        gram = b.detach().double().T @ b.detach().double() + 1e-6 * torch.eye(16).to(a.device, torch.float64)
        worst_condition = max(worst_condition, torch.linalg.cond(gram))
        expected = torch.linalg.solve(gram, a.grad.double())
        optimizer.step()
        # With beta1 = 0 the first moment is the preconditioned gradient, less the rounding of the one before.
        found = optimizer.state[a]["exp_avg"]
        assert error(found, expected) < 1e-5 if expected.any() else not found.any()
    assert worst_condition > 1e6


@pytest.mark.parametrize("side", [0, 1])
def test_ill_conditioned_partner_on_either_side(variant, side):
    pair = make_pair(16, 64, 64, device=variant.device)
    partner = (torch.randn(16, 1).sign() @ torch.randn(1, 64).sign() * 0.3 + 1e-4 * torch.randn(16, 64)).to(pair[0])
    grad = partner @ torch.randn(64, 64).to(partner)
    pair[1 - side].requires_grad_(False).copy_(partner if side else partner.T)
    pair[side].grad = grad.T.contiguous() if side else grad
    oracle = Oracle(*pair, 1.0)
    oracle.step(pair[0].grad, pair[1].grad)
    altopt.SGDr(pair, 1.0, backend=variant.name).step()
    assert error(pair[side], oracle.factors[side]) < 1e-6


@on("cpp-avx512", "cpp-avx2", "cpp-portable")
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("rank", [2, 3, 4, 8, 16, 21])
def test_the_cpu_is_accurate_at_every_condition_number(variant, side, rank):
    """It chooses between fp32 and fp64 by that number."""
    for digits in torch.arange(0, 9, 0.5):
        left, right = (torch.linalg.qr(torch.randn(size, rank)).Q for size in (rank, 203))
        partner = left * torch.logspace(0, -digits / 2, rank) @ right.T
        grad = partner @ torch.randn(203, 77)
        pair = [torch.zeros(rank, 77), partner.T.contiguous()] if side == 0 else [partner, torch.zeros(77, rank)]
        pair[side].requires_grad_().grad = grad.T.contiguous() if side else grad
        oracle = Oracle(*pair, 1.0, 0.0)
        oracle.step(pair[0].grad, pair[1].grad)
        altopt.ScaledSGD(pair, 1.0, optimizer_reg=0.0, backend=variant.name).step()
        assert error(pair[side], oracle.factors[side]) < 1e-5, digits


def test_singular_gram_matrices_without_damping(variant):
    zero, repeated = (make_pair(5, b_scale=0.0, device=variant.device) for _ in range(2))
    with torch.no_grad():
        repeated[1].copy_(torch.randn(29, 1).expand(29, 5))
    rescued = [1e-6, 1e-6 * repeated[1].detach().double().square().sum(0).max().item()]
    oracles = [Oracle(*pair, 1e-3, damping) for pair, damping in zip((zero, repeated), rescued, strict=True)]
    give_gradients(zero + repeated)
    altopt.ScaledSGD(zero + repeated, 1e-3, optimizer_reg=0.0, backend=variant.name).step()
    for (a, b), oracle in zip((zero, repeated), oracles, strict=True):
        oracle.step(a.grad, b.grad)
        assert error(a, oracle.factors[0]) < 1e-6
        assert b.isfinite().all()


def packed(layout, device, dtype=torch.float32):
    """Three experts of rank 5, their group, and a function that picks one expert's pair out of two tensors."""
    a, b = (factor.detach() for factor in make_pair(5, experts=(3,), device=device, dtype=dtype))
    if layout == "interleaved":
        a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1).contiguous()

    def pick(a, b, expert):
        if layout == "stacked":
            return a[expert], b[expert]
        return a.view(3, 5, -1)[expert], b.view(-1, 5, 3)[..., expert]

    pair = copies([a.requires_grad_(), b.requires_grad_()])
    return pair, {"params": pair, "param_names": ["lora_A", "lora_B"], "packed": {"lora_A": 3}}, pick


@pytest.mark.parametrize("layout", ["stacked", "interleaved"])
@pytest.mark.parametrize("scaled", [True, False])
def test_each_packed_expert_is_a_pair_with_its_own_steps(variant, layout, scaled):
    pair, group, pick = packed(layout, variant.device)
    optimizer_class, damping = (altopt.AdamWr, 1e-6) if scaled else (altopt.lora.AdamW, None)
    optimizer = optimizer_class([group], 0.01, correct_bias=True, weight_decay=1.0, backend=variant.name)
    oracles = [Oracle(*pick(*pair, e), 0.01, damping, BETAS, correct_bias=True, decay=1.0) for e in range(3)]
    for idle in ([0, 2], [2]):
        give_gradients(pair)
        for expert, oracle in enumerate(oracles):
            a_grad, b_grad = pick(pair[0].grad, pair[1].grad, expert)
            if expert in idle:
                a_grad.zero_(), b_grad.zero_()
                continue
            if expert == 0:  # Used, but only its last entry shows it.
                a_grad.zero_(), b_grad.zero_()
                b_grad[-1, -1] = 1
            oracle.step(a_grad, b_grad)
        optimizer.step()
    assert [optimizer.state[factor]["step"].tolist() for factor in pair] == [[1, 2, 0]] * 2
    for expert, oracle in enumerate(oracles):
        for found, expected in zip(pick(*pair, expert), oracle.factors, strict=True):
            assert error(found, expected) <= (0 if expert == 2 else 1e-5)


def beside_moving_neighbours(backend, device, heights):
    """Every second element rests, at every code in turn. Returns the codes and scales before and after each step.

    `heights` is (steps, blocks): the size of the moving elements, where the first scale is 0.3. The last block is cut.
    """
    size = 256 * heights.shape[1] - 51
    codes, scales = (torch.arange(size) // 2 % 256).byte(), torch.full(heights.shape[1:], 0.3)
    moments = Moments(*(each.to(device, copy=True) for each in (codes, codes, scales, scales)))
    job = ConvertJob(moments, *torch.empty(2, size, device=device), Seed(0, 0))
    history = [[each.to("cpu", copy=True) for each in moments]]
    for step, height in enumerate(heights):
        decode_moments(backend, [job])
        job.m[1::2] = job.v[1::2] = height.repeat_interleave(128)[: size // 2].to(device)
        encode_moments(backend, [job._replace(seed=Seed(0, step))])
        history.append([each.to("cpu", copy=True) for each in moments])
    return history


def test_resting_8_bit_moments_do_not_drift_however_their_scale_moves(variant):
    """Each pair of blocks has a cycle: scales that stay, jump and sink, climb and drop, or go to extremes."""
    cycles = [[0.2, 0.25, 0.1], [2.3, 0.7, 0.01], [0.5, 9.0, 0.01], [3e38, 1e-3, 0.0]]
    heights = torch.tensor(cycles).repeat_interleave(2, 0).T.repeat(2, 1)
    history = beside_moving_neighbours(variant.backend, variant.device, heights)
    expected = beside_moving_neighbours(select_backend("reference", "cpu"), "cpu", heights)
    for found, wanted in zip(history, expected, strict=True):
        assert same([found[0][::2], found[1][::2], *found[2:]], [wanted[0][::2], wanted[1][::2], *wanted[2:]])
    for moment, signed in enumerate((True, False)):
        values = torch.stack([decode(each[moment], each[2 + moment], signed=signed) for each in history])
        scales = torch.stack([each[2 + moment] for each in history]).repeat_interleave(256, 1)[:, : values.shape[1]]
        resting = values[:, ::2]
        assert torch.equal(resting[6, :768], resting[3, :768])
        assert torch.equal(resting[6, 128:256], resting[0, 128:256])
        one_code = (resting.abs().maximum(resting[0].abs()) + scales.amax(0)[::2] / TOP[signed]) / 16
        assert ((resting - resting[0]).abs() <= 1.001 * one_code).all()
        assert signed or (resting[:, resting[0] > 0] > 0).all()
        moving = heights.repeat_interleave(128, 1)[:, : values.shape[1] // 2]
        assert ((values[1:, 1::2] - moving).abs() <= moving / 16 + scales[1:, 1::2] / TOP[signed] / 15).all()


@pytest.mark.parametrize("layout", ["stacked", "interleaved"])
@pytest.mark.parametrize("optimizer_class", [altopt.ScaledAdamW, altopt.lora.AdamW])
def test_an_idle_experts_8_bit_moments_do_not_drift(layout, optimizer_class):
    """It shares its blocks with experts that go on. Rounded afresh in each step, it would be off by a tenth."""
    pair, group, pick = packed(layout, "cpu")
    optimizer = optimizer_class([group | {"min_8bit_size": 1}], 1e-4, betas=(0.9, 0.9), state_bits=8)
    moments = []
    for step in range(63):
        give_gradients(pair)
        for grad in pick(pair[0].grad, pair[1].grad, 1) if step > 2 else ():
            grad.zero_()
        optimizer.step()
        for key in ("exp_avg", "exp_avg_sq") if step in (2, 62) else ():
            stored = [(optimizer.state[factor][key], optimizer.state[factor][f"{key}_absmax"]) for factor in pair]
            moments += pick(*(decode(*each, signed=key == "exp_avg") for each in stored), 1)
    assert max(map(error, moments[4:], moments[:4])) < 0.03


@compiled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_as_the_reference_does(variant, dtype):
    results = []
    for backend, device in ((variant.name, variant.device), ("reference", "cpu")):
        torch.manual_seed(0)
        pair, group, _ = packed("interleaved", device, dtype)
        plain = make_pair(7, dtype=dtype, device=device)
        lone = torch.nn.Parameter(torch.randn(5000).to(device, dtype))
        named = [("x.lora_A", plain[0]), ("x.lora_B", plain[1]), ("bias", lone)]
        optimizer = altopt.ScaledAdamW([group, {"params": named}], 1e-3, weight_decay=0.1, backend=backend)
        for _ in range(2):
            give_gradients([*pair, *plain, lone])
            optimizer.step()
        results.append([param.detach().cpu() for param in (*pair, *plain, lone)])
    for found, expected in zip(*results, strict=True):
        assert (found != expected).float().mean() < 0.02  # With other random bits, a third would differ.
        assert error(found, expected) < 1e-3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From numpy, in Triton's interpreter.
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("optimizer_class", [altopt.ScaledAdamW, altopt.ScaledSGD])
def test_unusable_entries_reach_nothing(variant, optimizer_class, bad):
    a, b = pair = make_pair(4, device=variant.device)
    before = copies(pair)
    optimizer = optimizer_class([("x.lora_A", a), ("x.lora_B", b)], 0.01, backend=variant.name)
    give_gradients(pair)
    b.grad[3, 1] = bad
    with pytest.warns(altopt.AltoptWarning, match=r"gradient of parameter 'x.lora_B' \(shape \(29, 4\)\) has"):  # noqa: PT031
        optimizer.step()
        b.cpu()  # Waits for the device, so that the next step has the flags.
        optimizer.zero_grad()
        optimizer.step()
    assert (b != before[1]).any(1).tolist() == [row != 3 for row in range(29)]
    state = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    assert all(tensor.isfinite().all() for tensor in pair + state)


def test_tensors_on_their_own_match_torch(variant):
    ours = [torch.nn.Parameter(torch.randn(shape).to(variant.device)) for shape in [(70_001,), (), (0, 3), (3, 5, 2)]]
    theirs = copies(ours)
    give_gradients(ours, 1), give_gradients(theirs, 1)
    altopt.lora.SGD(ours, 0.1, backend=variant.name).step()
    torch.optim.SGD(theirs, 0.1).step()
    altopt.lora.AdamW(ours, 0.1, eps=1e-12, correct_bias=True, backend=variant.name).step()
    torch.optim.AdamW(theirs, 0.1, eps=1e-12, weight_decay=0).step()
    torch.testing.assert_close(ours, theirs)


def test_nothing_outside_the_tensors_changes(variant):
    """The tensors are unaligned neighbours in one buffer."""
    memory = torch.randn(1000).to(variant.device)
    a, b, a_grad, b_grad = (memory[start : start + size] for start, size in [(1, 57), (101, 39), (201, 57), (301, 39)])
    before = memory.clone()
    factors = [Factor(weight, grad, move=MOVE) for weight, grad in ((a, a_grad), (b, b_grad))]
    assert step_pairs(variant.backend, [PairJob(*factors, PairShape(3), 1e-3, False)]).tolist() == [0, 0]
    assert (memory != before).nonzero().flatten().tolist() == [*range(1, 58), *range(101, 140)]


@each_backend
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad": torch.zeros(3, 4)}, "has shape"),
        ({"grad": torch.zeros(8, 2).T}, "not contiguous"),
        ({"m": torch.zeros(2, 8)}, "one moment"),
        ({"m": torch.zeros(2, 8).half(), "v": torch.zeros(2, 8)}, "float16"),
        ({"steps": torch.zeros(1, dtype=torch.int64)}, "packed experts"),
        ({"weight": torch.zeros(7)}, "does not hold"),
    ],
)
def test_a_bad_job_is_refused_before_any_job_runs(variant, change, message):
    weight = torch.ones(2, 8, device=variant.device)
    good = Factor(weight, torch.ones_like(weight), move=MOVE)
    bad = good._replace(**{key: value.to(variant.device) for key, value in change.items()})
    with pytest.raises((TypeError, ValueError), match=message):
        step_pairs(
            variant.backend,
            [PairJob(factor, Factor(weight.clone()), PairShape(2), None, True) for factor in (good, bad)],
        )
    assert same([weight], [torch.ones_like(weight)])
