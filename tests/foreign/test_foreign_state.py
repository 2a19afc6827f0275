import copy
import functools
import os

import pytest
import torch
from torch import nn

import altopt

bitsandbytes = pytest.importorskip("bitsandbytes")
galore_torch = pytest.importorskip("galore_torch")

ADAM = {"lr": 3e-3, "betas": (0.8, 0.99), "eps": 1e-7, "weight_decay": 0.1}
PROJECTION = {"rank": 32, "update_proj_gap": 6, "scale": 0.5, "proj_type": "std"}
GaLoreTorch = functools.partial(galore_torch.GaLoreAdamW, no_deprecation_warning=True)


def galore_torch_8bit(params, **options):
    optimizer = galore_torch.GaLoreAdamW8bit(params, **options)
    optimizer.args.max_unorm, optimizer.args.skip_zeros = 0.0, False  # It predates today's bitsandbytes.
    return optimizer


@pytest.fixture(autouse=True)
def _galore_torch_runs_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


@pytest.fixture
def model():
    """Tall, square and wide matrices, with two of one shape."""
    return nn.Sequential(nn.Linear(48, 140), nn.Linear(140, 140), nn.Linear(140, 140), nn.Linear(140, 48))


def groups_of(model, projection=None):
    if projection is None:
        return list(model.parameters())
    return [{"params": [layer.bias for layer in model]}, {"params": [layer.weight for layer in model], **projection}]


def train(model, optimizer, steps):
    """The change of each weight, under gradients that depend only on the step."""
    before = [param.detach().clone() for param in model.parameters()]
    for step in steps:
        optimizer.zero_grad()
        for index, param in enumerate(model.parameters()):
            drift = torch.randn(param.shape, generator=torch.Generator().manual_seed(index))
            noise = torch.randn(param.shape, generator=torch.Generator().manual_seed(100 * step + 100 + index))
            param.grad = ((index + 1) * (drift + noise)).to(param.dtype) if param.requires_grad else None
        optimizer.step()
    return [(param.detach() - old).float() for param, old in zip(model.parameters(), before, strict=True)]


def distance(updates, expected):
    return max((got - wanted).norm() / wanted.norm() for got, wanted in zip(updates, expected, strict=True))


def assert_same_state(optimizer, saved):
    now = optimizer.state_dict()
    assert now["param_groups"] == saved["param_groups"]
    assert now["state"].keys() == saved["state"].keys()
    for position, state in now["state"].items():
        for key, value in state.items():
            old = saved["state"][position][key]
            assert torch.equal(value, old) if isinstance(value, torch.Tensor) else value == old


@pytest.mark.parametrize(
    ("peer", "ours", "projection", "tolerance"),
    [
        pytest.param(torch.optim.AdamW, altopt.GaLoreAdamW, None, 1e-3, id="torch"),
        pytest.param(torch.optim.AdamW, altopt.AdamW8bit, None, 0.03, id="torch-to-8bit"),
        pytest.param(bitsandbytes.optim.AdamW8bit, altopt.AdamW8bit, None, 0.05, id="bitsandbytes"),
        pytest.param(bitsandbytes.optim.AdamW32bit, altopt.GaLoreAdamW, None, 1e-3, id="bitsandbytes-32bit"),
        pytest.param(galore_torch_8bit, altopt.AdamW8bit, PROJECTION, 0.05, id="galore-8bit"),
        pytest.param(GaLoreTorch, altopt.AdamW8bit, PROJECTION, 0.03, id="galore-to-8bit"),
        *(
            pytest.param(GaLoreTorch, altopt.GaLoreAdamW, PROJECTION | {"proj_type": kind}, 1e-3, id=f"galore-{kind}")
            for kind in ("std", "reverse_std", "left", "right", "full")
        ),
        pytest.param(GaLoreTorch, altopt.GaLoreAdamW, PROJECTION | {"rank": 48}, 1e-3, id="galore-full-rank"),
    ],
)
def test_the_run_continues_from_a_file(model, tmp_path, peer, ours, projection, tolerance):
    old = peer(groups_of(model, projection), **ADAM)
    train(model, old, range(3))
    torch.save(old.state_dict(), tmp_path / "optimizer.pt")
    moved, restarted = copy.deepcopy(model), copy.deepcopy(model)
    # The options come from the checkpoint. An exact refresh has the peer's signs, so the run can go on across one.
    shape = projection and {"rank": projection["rank"], "proj_type": projection["proj_type"], "refresh": "svd"}
    new = ours(groups_of(moved, shape))
    altopt.load_foreign_state(new, tmp_path / "optimizer.pt")
    expected = train(model, old, range(3, 8))
    assert distance(train(moved, new, range(3, 8)), expected) < tolerance
    afresh = train(restarted, ours(groups_of(restarted, projection), **ADAM), range(3, 8))
    assert distance(afresh, expected) > 0.2


def test_bitsandbytes_moments_are_decoded_as_it_decodes_them(model):
    old = bitsandbytes.optim.AdamW8bit(model.parameters())
    train(model, old, range(2))
    new = altopt.GaLoreAdamW(model.parameters())
    altopt.load_foreign_state(new, old.state_dict())
    theirs, ours = old.state[model[0].weight], new.state[model[0].weight]
    for number, key in ((1, "exp_avg"), (2, "exp_avg_sq")):
        absmax, code = theirs[f"absmax{number}"], theirs[f"qmap{number}"]
        codes = theirs[f"state{number}"]
        expected = bitsandbytes.functional.dequantize_blockwise(codes, absmax=absmax, code=code, blocksize=256)
        torch.testing.assert_close(ours[key], expected, rtol=1e-6, atol=0)


def test_a_live_state_dict_in_bf16_is_copied_and_gains_a_residual(model):
    model.bfloat16()
    old = GaLoreTorch(groups_of(model, PROJECTION), **ADAM)
    train(model, old, range(2))
    kept = old.state[model[0].weight]["exp_avg"].clone()
    new = altopt.GaLoreAdamW(groups_of(model, {"rank": 32, "residual": True}))
    altopt.load_foreign_state(new, {"epoch": 3, "optimizer": old.state_dict()})
    assert torch.equal(new.state[model[0].weight]["exp_avg"], kept.float())
    train(model, new, [2])
    assert new.state[model[0].weight]["step"] == 3
    assert new.state[model[0].weight]["residual_norm"] > 0
    assert torch.equal(old.state[model[0].weight]["exp_avg"], kept)


def test_a_schedule_continues(model):
    def scheduled(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=10)

    old = torch.optim.AdamW(model.parameters())
    old_schedule = scheduled(old)
    train(model, old, [0])
    old_schedule.step()
    new = altopt.AdamW8bit(model.parameters())
    altopt.load_foreign_state(new, old.state_dict())
    new_schedule = torch.optim.lr_scheduler.OneCycleLR(new, max_lr=0.01, total_steps=10, last_epoch=0)
    for optimizer, schedule in ((old, old_schedule), (new, new_schedule)):
        train(model, optimizer, [1])
        schedule.step()
    assert new.param_groups[0]["lr"] == old.param_groups[0]["lr"] != 1e-3
    assert new.param_groups[0]["betas"] == old.param_groups[0]["betas"]


def assert_each_has_its_own_moments(old, new):
    assert old.state.keys() == new.state.keys()
    for param, state in old.state.items():
        assert torch.equal(new.state[param]["exp_avg"], state["exp_avg"])


def test_other_groups_are_matched_through_the_model(model):
    weights, biases = [layer.weight for layer in model], [layer.bias for layer in model]
    old = torch.optim.AdamW([{"params": weights, "weight_decay": 0.2}, {"params": biases, "weight_decay": 0.0}])
    train(model, old, [0])
    new = altopt.GaLoreAdamW([{"params": biases[::-1]}, {"params": weights[2:]}, {"params": weights[:2]}], 0.1)
    with pytest.raises(ValueError, match=r"groups of \[4, 4\] parameters, the optimizer of \[4, 2, 2\].*order=model"):
        altopt.load_foreign_state(new, old.state_dict())
    altopt.load_foreign_state(new, old.state_dict(), order=model)
    assert_each_has_its_own_moments(old, new)
    assert [(group["lr"], group["weight_decay"]) for group in new.param_groups] == [(1e-3, 0), (1e-3, 0.2), (1e-3, 0.2)]
    merged = altopt.GaLoreAdamW(model.parameters(), weight_decay=0.05)
    with pytest.warns(altopt.AltoptWarning, match="differ in the checkpoint's weight_decay"):
        altopt.load_foreign_state(merged, old.state_dict(), order=model)
    assert merged.param_groups[0]["weight_decay"] == 0.05


def test_a_group_that_had_two_rates_does_not_continue_at_a_third(model):
    old = torch.optim.AdamW([{"params": model[:2].parameters(), "lr": 1e-5}, {"params": model[2:].parameters()}], 2e-5)
    train(model, old, [0])
    with pytest.raises(ValueError, match=r"rates \[1e-05, 2e-05\], and its own is 0.001"):
        altopt.load_foreign_state(new := altopt.AdamW8bit(model.parameters()), old.state_dict(), order=old.param_groups)
    assert not new.state
    with pytest.warns(altopt.AltoptWarning, match="differ in the checkpoint's lr"):
        altopt.load_foreign_state(altopt.AdamW8bit(model.parameters(), 2e-5), old.state_dict(), order=old.param_groups)


def test_frozen_parameters_in_the_old_optimizer_are_passed_over(model):
    model[1].requires_grad_(False)
    old = torch.optim.AdamW(model.parameters())
    train(model, old, [0])
    new = altopt.GaLoreAdamW([param for param in model.parameters() if param.requires_grad])
    altopt.load_foreign_state(new, old.state_dict(), order=model)
    assert_each_has_its_own_moments(old, new)


def test_names_are_matched_whatever_the_order(model):
    old = torch.optim.AdamW(model.named_parameters())
    train(model, old, [0])
    new = altopt.GaLoreAdamW(list(model.named_parameters())[::-1])
    altopt.load_foreign_state(new, old.state_dict())
    assert_each_has_its_own_moments(old, new)


def test_an_order_that_shapes_cannot_tell_is_asked_for(model):
    groups = [{"params": [*model[0].parameters(), *model[2].parameters()]}]
    groups.append({"params": [*model[1].parameters(), *model[3].parameters()]})
    old = torch.optim.AdamW(groups)
    train(model, old, [0])
    new = altopt.GaLoreAdamW(model.parameters())
    with pytest.raises(ValueError, match="more than one way"):
        altopt.load_foreign_state(new, old.state_dict(), order=model)
    altopt.load_foreign_state(new, old.state_dict(), order=groups)
    assert_each_has_its_own_moments(old, new)


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_code_is_not_run(model, tmp_path):
    torch.save({"state": {0: {"projector": Hostile(tmp_path / "ran")}}, "param_groups": []}, tmp_path / "optimizer.pt")
    with pytest.raises(ValueError, match=r"pickled \w+\.mkdir"):
        altopt.load_foreign_state(altopt.AdamW8bit(model.parameters()), tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def refused(model):
    def check(source, cause, projection=None, **options):
        optimizer = altopt.AdamW8bit(groups_of(model, projection))
        train(model, optimizer, [9])
        before = copy.deepcopy(optimizer.state_dict())
        with pytest.raises(ValueError, match=cause):
            altopt.load_foreign_state(optimizer, source, **options)
        assert_same_state(optimizer, before)

    return check


def state_of(peer, model, projection=None, **options):
    optimizer = peer(groups_of(model, projection), **options)
    train(model, optimizer, [0])
    return optimizer.state_dict()


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_refused(model, tmp_path, refused, share):
    path = tmp_path / "optimizer.pt"
    torch.save(state_of(GaLoreTorch, model, PROJECTION), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    refused(path, "truncated", PROJECTION)


@pytest.mark.parametrize(
    ("peer", "options", "cause"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, "momentum_buffer.*not that of"),
        (torch.optim.NAdam, {}, "mu_product.*not that of"),
        (bitsandbytes.optim.Lion8bit, {}, "not that of"),
        (torch.optim.AdamW, {"amsgrad": True}, "amsgrad=True"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "L2 penalty"),
        (altopt.AdamW8bit, {}, "saved by altopt"),
    ],
)
def test_another_algorithm_is_refused(model, refused, peer, options, cause):
    refused(state_of(peer, model, **options), cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rank": 16}, "at rank 32 in the checkpoint, but .* at rank 16"),
        ({"proj_type": "left"}, "right .* but .* left"),
    ],
)
def test_another_projection_is_refused(model, refused, change, cause):
    refused(state_of(GaLoreTorch, model, PROJECTION), cause, PROJECTION | change)


def test_full_and_projected_moments_do_not_mix(model, refused):
    refused(state_of(torch.optim.AdamW, model), "not projected in the checkpoint", PROJECTION, order=model)
    refused(state_of(GaLoreTorch, model, PROJECTION), "not projected in the optimizer", order=model)


def test_another_model_is_refused(model, refused):
    other = copy.deepcopy(model)
    other[3] = nn.Linear(48, 140)
    refused(state_of(torch.optim.AdamW, other), r"has shape \(140, 48\), which does not fit parameter 6")
    refused(state_of(torch.optim.AdamW, other), "no entry of the checkpoint has the shape", order=model)
    refused(state_of(torch.optim.AdamW, other[:3]), "has 6 parameters, and the model trains 8", order=model)


def test_damaged_state_is_refused(model, refused):
    refused(model.state_dict(), "state of 0 optimizers")
    refused(torch.optim.AdamW(model.parameters()).state_dict(), "has no state")
    saved = state_of(torch.optim.AdamW, model)
    saved["state"][7]["exp_avg"][0] = torch.nan
    refused(saved, "not finite")
    saved = state_of(bitsandbytes.optim.AdamW8bit, model)
    saved["state"][2]["__bnb_optimizer_quant_state__"]["absmax2"] = torch.ones(3)
    refused(saved, "do not fit")


def test_only_adamw_takes_foreign_state(model):
    with pytest.raises(TypeError, match="not SGD"):
        altopt.load_foreign_state(torch.optim.SGD(model.parameters()), state_of(torch.optim.AdamW, model))


MUON = {"lr": 0.02, "momentum": 0.9, "nesterov": False, "ns_steps": 4, "adjust_lr_fn": "match_rms_adamw", "eps": 1e-6}


def torchs_pair(model):
    biases, weights = (group["params"] for group in groups_of(model, {}))
    return torch.optim.Muon(weights, **MUON), torch.optim.AdamW(biases, **ADAM)


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 0.05), (8, 0.05), (4, 0.2)])
def test_muon_continues_from_torchs_muon_and_the_adamw_beside_it(model, bits, tolerance, tmp_path):
    muon, adamw = torchs_pair(model)
    muon.register_step_post_hook(lambda *_: adamw.step())
    train(model, muon, range(5))
    torch.save(muon.state_dict(), tmp_path / "muon.pt")
    twin = copy.deepcopy(model)
    ours = altopt.Muon(altopt.muon_param_groups(twin, ["0", "1", "2", "3"]), state_bits=bits)
    altopt.load_foreign_state(ours, [tmp_path / "muon.pt", adamw.state_dict()], order=twin)
    assert ours.param_groups[0].items() >= ADAM.items()
    assert ours.param_groups[1].items() >= MUON.items()
    assert distance(train(twin, ours, range(5, 8)), train(model, muon, range(5, 8))) < tolerance


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (torch.optim.Muon, altopt.AdamW8bit, "trained by Muon, but gets AdamW"),
        (torch.optim.AdamW, altopt.Muon, "trained by AdamW, but gets Muon"),
        (functools.partial(torch.optim.SGD, momentum=0.9), altopt.Muon, "not that of torch's AdamW or Muon"),
    ],
)
def test_a_momentum_does_not_pass_between_algorithms(model, theirs, ours, message):
    weights = [layer.weight for layer in model]
    train(model, old := theirs(weights), range(1))
    with pytest.raises(ValueError, match=message):
        altopt.load_foreign_state(ours(weights), old.state_dict())


def test_muons_state_tells_a_matrix_from_a_head_of_its_shape():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    olds = torch.optim.AdamW(model[2].parameters()), torch.optim.Muon(model[:2].parameters())
    for old in olds:
        train(model, old, range(1))
    ours = altopt.Muon(altopt.muon_param_groups(model), state_bits=32)
    altopt.load_foreign_state(ours, [old.state_dict() for old in olds], order=model)
    assert torch.equal(*(each.state[model[1].weight]["momentum_buffer"] for each in (ours, olds[1])))


def test_a_vectors_eps_that_a_muon_group_cannot_take_is_not_dropped_in_silence(model):
    for old in (olds := torchs_pair(model)):
        train(model, old, range(1))
    ours = altopt.Muon(model.parameters(), lr=0.02)
    with pytest.warns(altopt.AltoptWarning, match="eps"):
        altopt.load_foreign_state(ours, [old.state_dict() for old in olds], order=model)


@pytest.mark.parametrize("name", ["LAMB", "RAdam"])
def test_other_algorithms_with_adams_moments_are_refused(name):
    weight = torch.nn.Parameter(torch.randn(128, 70))
    weight.grad = torch.randn_like(weight)
    old = getattr(torch.optim if "Adam" in name else pytest.importorskip("bitsandbytes").optim, name)([weight])
    old.step()
    with pytest.raises(ValueError, match=r"not (that of torch's )?AdamW"):
        altopt.load_foreign_state(altopt.AdamW8bit([weight]), old.state_dict())
