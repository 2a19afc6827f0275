"""`prepare` and `restore`, the table behind them, and options as people type them."""

import copy
import inspect
import logging

import pytest
import torch
from accelerate import Accelerator
from torch import nn

import altopt
from altopt.cli.text import built_in_text
from altopt.low_rank.gradient import projection_of
from altopt.recipes import METHODS, choose, parsed
from tests.hf.trainers import llama, loss_of, weights
from tests.training import through_a_file


def steps(model, optimizer, count):
    for _ in range(count):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def test_the_default_projects_every_matrix_and_spares_the_vectors(caplog):
    with caplog.at_level(logging.INFO, "altopt"):
        optimizer = altopt.prepare(model := llama(attention_bias=True), 1e-3, rank=8)
    loss_of(model).backward()
    for slot in optimizer.slots():
        is_matrix = slot.param.ndim == 2
        assert bool(projection_of(slot.grad)) is is_matrix
        assert (slot.group["lr"], slot.group["weight_decay"]) == (1e-3, 0.01 * is_matrix)
        assert slot.group["use_muon"] is ("proj.weight" in slot.name)
        assert slot.group.get("scale") == ("auto" if is_matrix else None)
    assert caplog.messages == [
        "galore_muon trains 19,872 weights in float32, 97.9% of them projected at rank 8; low_rank_backward is "
        "on; 13 tensors keep whole gradients, 0.00166 MB in all, the largest parameter "
        "'model.layers.0.self_attn.q_proj.bias' (shape (32,)); the fused head is on"
    ]


def test_the_default_rank_suits_a_narrow_model_and_only_a_users_rank_is_warned_of():
    altopt.prepare(llama(), 1e-3)
    with pytest.warns(altopt.AltoptWarning, match="clamped"):
        altopt.prepare(llama(), 1e-3, rank=64)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_resumes_bit_for_bit_and_restores_what_it_learned(method):
    def prepared(model):
        return model, altopt.prepare(model, 1e-2, method=method, **{"rank": 8} if METHODS[method].projects else {})

    model, optimizer = prepared(llama(method))
    assert not torch.equal(steps(model, optimizer, 2), weights(llama(method)))
    twin, again = prepared(copy.deepcopy(model))
    again.load_state_dict(through_a_file(optimizer.state_dict()))
    assert torch.equal(learned := steps(model, optimizer, 2), steps(twin, again, 2))
    assert torch.equal(weights(altopt.restore(model)), learned)
    assert not torch.equal(steps(model, torch.optim.AdamW(model.parameters()), 1), learned)
    altopt.prepare(model, 1e-2, method=method)


@pytest.mark.parametrize("method", ["galore_muon", "muon", "scaled_adamw"])
def test_a_frozen_weight_trains_once_it_thaws(method):
    model = llama(method)
    head = model.get_output_embeddings().weight.requires_grad_(False)
    optimizer, before = altopt.prepare(model, 1e-2, method=method), head.clone()
    steps(model, optimizer, 1)
    assert torch.equal(head, before)
    head.requires_grad_()
    steps(model, optimizer, 1)
    assert not torch.equal(head, before)


def test_scaled_adamws_first_step_on_small_gradients_is_as_long_as_adamws():
    def first_step(build):
        optimizer, start = build(model := llama("scaled_adamw")), weights(model)
        (1e-4 * loss_of(model)).backward()
        optimizer.step()
        return (weights(model) - start).norm()

    ours = first_step(lambda model: altopt.prepare(model, 1e-2, method="scaled_adamw", weight_decay=0))
    assert ours / first_step(lambda model: torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0)) > 0.9


def test_the_other_backward_passes_and_a_model_that_the_pass_cannot_cover():
    for options, kind in [
        ({"method": "galore_adamw", "residual": True}, torch.Tensor),
        ({"low_rank_backward": False}, torch.Tensor),
    ]:
        altopt.prepare(model := llama(), 1e-3, rank=8, **options)
        loss_of(model).backward()
        assert {type(param.grad) for param in model.parameters()} == {kind}
    altopt.prepare(model := llama(), 1e-3, rank=8, step_in_backward=True)
    loss_of(model).backward()
    assert not torch.equal(stepped := weights(model), weights(llama()))
    loss_of(altopt.restore(model)).backward()
    assert torch.equal(weights(model), stepped)
    assert altopt.prepare(nn.Sequential(nn.Conv2d(8, 8, 3)), 1e-3, target_modules=["0"]).param_groups[-1]["rank"] == 64


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "lion"}, "method must be one of .*'lion'"),
        ({"rnak": 8}, "no option 'rnak'; it takes rank"),
        ({"method": "muon", "rank": 8}, "'muon' has no option 'rank'"),
        ({"method": "scaled_sgd", "betas": (0.9, 0.9)}, "no option 'betas'"),
        ({"method": "scaled_adamw"}, "no trainable LoRA adapters"),
        ({"rank": 0}, "rank must be"),
        ({"scale": "automatic"}, "a number or 'auto'"),
        ({"lr": -1}, "lr must be"),
        ({"residual": True}, "For 'residual', choose method='galore_adamw_8bit'"),
        (
            {"method": "galore_adamw", "residual": True, "low_rank_backward": True},
            "residual=True needs the whole gradient",
        ),
        ({"step_in_backward": True, "low_rank_backward": True}, "cannot be combined"),
        ({"method": "muon", "low_rank_backward": True}, "projects nothing"),
    ],
)
def test_what_cannot_be_built_is_refused_with_the_model_as_it_was(options, cause):
    model = llama()
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises((TypeError, ValueError), match=cause):
        altopt.prepare(model, **{"lr": 1e-3} | options)
    assert [set(vars(module)) for module in model.modules()] == before
    altopt.prepare(model, 1e-3)


@pytest.mark.parametrize("first", ["galore_adamw_8bit", "muon"])
def test_a_second_prepare_is_refused_and_the_first_goes_on(first):
    model, twin = llama(), llama()
    optimizer = altopt.prepare(model, 1e-3, method=first)
    for again in (model, nn.ModuleList([model]), model.model, torch.compile(model)):
        with pytest.raises(ValueError, match=r"prepared already; call altopt\.restore"):
            altopt.prepare(again, 1e-3, method="adamw_8bit")
    assert torch.equal(steps(model, optimizer, 2), steps(twin, altopt.prepare(twin, 1e-3, method=first), 2))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (" rank = 8,scale=auto, residual=True,", {"rank": 8, "scale": "auto", "residual": True}),
        ("ns_coefficients=(2, -1.5, 0.5), ns_steps=3", {"ns_coefficients": (2, -1.5, 0.5), "ns_steps": 3}),
        ("ns_coefficients=[2,-1.5,.5]", {"ns_coefficients": (2, -1.5, 0.5)}),
        ("ns_coefficients=2 -1.5 0.5", {"ns_coefficients": (2, -1.5, 0.5)}),
        ("ns_coefficients='2,-1.5,0.5'", {"ns_coefficients": (2, -1.5, 0.5)}),
        ("ns_dtype=torch.bfloat16,adjust_lr_fn=None", {"ns_dtype": "bfloat16", "adjust_lr_fn": None}),
        ("target_modules=q_proj,v_proj,rank=4", {"target_modules": "q_proj,v_proj", "rank": 4}),
        ("target_modules=['q_proj', 'v_proj']", {"target_modules": "q_proj, v_proj"}),
        (r"target_modules=.*\.\d{1,2}\.[qv]_proj", {"target_modules": r".*\.\d{1,2}\.[qv]_proj"}),
    ],
)
def test_options_as_people_type_them(text, options):
    assert parsed(text) == options


@pytest.mark.parametrize("method", METHODS)
def test_every_option_in_the_table_is_one_that_its_method_reads(method):
    recipe = METHODS[method]
    assert set(recipe.options) - {"embeddings"} <= set(inspect.signature(recipe.optimizer).parameters)
    assert choose({"method": method}).options == recipe.tuned


@pytest.fixture(scope="module")
def fine_tuned():
    """The held-out loss after fine-tuning a small pretrained Llama on other text than it knows."""
    text = torch.tensor(list(built_in_text()[:60000].encode())) % 128
    generator = torch.Generator().manual_seed(0)
    shifted = torch.where((text >= 97) & (text < 105), 201 - text, text)  # Eight letters change places.
    held_out = shifted[-4096:].view(-1, 32)

    def train(model, optimizer, data, count):
        generator.manual_seed(0)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, count)
        for _ in range(count):
            ids = data[torch.randint(50000, (16, 1), generator=generator) + torch.arange(32)]
            model(ids, labels=ids).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        return model(held_out, labels=held_out).loss.item()

    pretrained = llama(vocab_size=128, hidden_size=64, intermediate_size=128)
    untrained = train(pretrained, torch.optim.AdamW(pretrained.parameters(), 1e-2), text, 150)

    def fall(adapters, build):
        model = llama("scaled" * adapters, vocab_size=128, hidden_size=64, intermediate_size=128)
        known = pretrained.state_dict()
        for name, param in model.named_parameters():
            plain = name.removeprefix("base_model.model.").replace(".base_layer", "")
            param.detach().copy_(known.get(plain, param))
        return untrained - train(model, build(model), shifted, 40)

    return fall


@pytest.mark.parametrize("method", METHODS)
def test_at_adamws_own_rate_each_method_gains_nearly_what_adamw_gains(fine_tuned, method):
    adapters, options = method.startswith("scaled"), {"rank": 16} if METHODS[method].projects else {}
    rate = 1e-2 if adapters else 3e-3
    adamw = fine_tuned(adapters, lambda model: torch.optim.AdamW(model.parameters(), rate))
    rate = 3.0 if method == "scaled_sgd" else rate  # SGD's rate is of another kind.
    ours = fine_tuned(adapters, lambda model: altopt.prepare(model, rate, method=method, **options))
    assert adamw > 0.3
    assert ours > 0.9 * adamw


def test_a_frozen_body_gets_the_groups_and_the_pass_of_one_that_trains():
    model = llama()
    model.model.requires_grad_(False)
    optimizer = altopt.prepare(model, 1e-2, rank=8)
    steps(model, optimizer, 1)
    loss_of(model.requires_grad_()).backward()
    assert all(projection_of(param.grad) for param in model.parameters() if param.ndim == 2)
    resumed = altopt.prepare(llama(), 1e-2, rank=8)
    torch.optim.lr_scheduler.ConstantLR(resumed)
    resumed.load_state_dict(optimizer.state_dict())


def test_models_may_share_what_has_no_weights_that_train():
    shared = nn.GELU()
    for _ in range(2):
        assert altopt.prepare(nn.Sequential(nn.Linear(8, 8), shared, nn.Linear(8, 2)), 1e-3).param_groups


def test_stepping_during_backward_accumulates_and_notices_accelerates_count():
    def counts(**options):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
        optimizer = accelerator.prepare(altopt.prepare(model, 1e-3, step_in_backward=True, **options))
        for _ in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model))
                optimizer.step(), optimizer.zero_grad()
        return {state["step"] for state in optimizer.state.values()}

    assert counts(accumulation_steps=2) == {2}
    with pytest.raises(ValueError, match="accumulates 2 batches"):
        counts()
