"""The mean of sampled gradients is the exact gradient, on every family, path and backend."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import altopt.vcas
from altopt.kernels.backends import select_backend
from altopt.kernels.sampling import reference
from tests.variants import on
from tests.vcas import models
from tests.vcas.models import WIDTH, checkpointed, own, under_autocast, with_lora
from tests.vcas.statistics import assert_unbiased, draws, gradient


class Coupled(models.Block):
    def forward(self, x):
        return super().forward(x - x.mean(0)) + x.roll(1, 0)


class InPlace(models.Block):
    def forward(self, x):
        x += self.down(self.up(self.norm(x.clone())).relu_())
        return x


class Positional(models.Block):
    """Takes a tensor whose first axis is as long as the batch, but counts tokens."""

    def forward(self, x, positions):
        return super().forward(x + positions)


class Borrowing(models.Block):
    def forward(self, x):
        return super().forward(x * self.borrowed[0])


def borrowing():
    model, loss = own(block=Borrowing)
    for block in model.blocks:
        block.borrowed = [model.stem.bias]
    return model, loss


def positional():
    positions = torch.randn(models.SAMPLES, WIDTH)
    return own(tokens=models.SAMPLES, block=Positional, call=lambda block, x: block(x, positions=positions))


def two_forwards():
    model, first, second = models.Stack(), models.features(6), models.features(3, 7)
    return model, lambda: model(first).square().mean() + model(second).sin().mean()


def frozen_below():
    model, loss = own(depth=3)
    for part in (model.stem, model.blocks[0], model.blocks[2].up):
        part.requires_grad_(False)
    return model, loss


def torch_encoder():
    return own(block=lambda: nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True))


def checkpointed_by_user(reentrant):
    return own(call=lambda block, x: checkpoint(block, x, use_reentrant=reentrant))


CASES = {
    "bert": models.bert,
    "bert-fused-attention": lambda: models.bert(attention_probs_dropout_prob=0.0),
    "vit": models.vit,
    "gpt2": models.gpt2,
    "llama": models.llama,
    "llama-hidden-states": lambda: models.llama({"output_hidden_states": True}),
    "llama-lora": lambda: with_lora(*models.llama()),
    "mixtral-router-loss": models.mixtral,
    "t5": models.t5,
    "checkpointed-bert-dropout": lambda: checkpointed(*models.bert()),
    "checkpointed-llama-hidden-states": lambda: checkpointed(*models.llama({"output_hidden_states": True})),
    "checkpointed-llama-lora-reentrant": lambda: checkpointed(*with_lora(*models.llama()), use_reentrant=True),
    "checkpointed-mixtral-router-loss": lambda: checkpointed(*models.mixtral()),
    "checkpointed-t5": lambda: checkpointed(*models.t5()),
    "checkpointed-by-user": lambda: checkpointed_by_user(False),
    "checkpointed-by-user-reentrant": lambda: checkpointed_by_user(True),
    "torch-encoder": torch_encoder,
    "coupled-samples": lambda: own(block=Coupled),
    "in-place": lambda: own(block=InPlace),
    "block-called-twice": lambda: own(call=lambda block, x: block(block(x))),
    "two-forwards": two_forwards,
    "frozen-below": frozen_below,
    "batch-of-one": lambda: own(samples=1),
}
RECOMPUTED = {
    "own": own,
    "two-forwards": two_forwards,
    "coupled-samples": CASES["coupled-samples"],
    "as-many-tokens-as-samples": positional,
    "borrowed-parameter": borrowing,
}


def check(model, loss, count=80, rounding=1e-5, **options):
    exact = gradient(model, loss)
    scheme = altopt.vcas.apply(model, **options)
    blocks = len(scheme.act_ratio_sched)
    scheme.set_ratios(act=[0.55] + [0.7] * (blocks - 1), weight=0.6)
    assert_unbiased(draws(model, loss, count), exact, rounding)


@pytest.mark.parametrize("case", CASES)
def test_models(case, either_way):
    check(*CASES[case]())


@pytest.mark.parametrize("case", RECOMPUTED)
def test_recomputing_own_blocks(case):
    check(*RECOMPUTED[case](), checkpoint=True)


@pytest.mark.parametrize("build", [models.gpt2, lambda: checkpointed(*models.llama())], ids=["gpt2", "checkpointed"])
def test_under_autocast(build):
    check(*under_autocast(*build()), rounding=2e-2)


@on("cuda")
@pytest.mark.parametrize("wrap", [under_autocast, checkpointed])
def test_with_the_fixed_shapes_of_a_gpu(variant, wrap):
    model, loss = models.llama(num_hidden_layers=1)
    check(*wrap(model.to(variant.device), loss), count=48, rounding=2e-2, backend=variant.name)


def test_two_models_in_one_graph():
    both, x = nn.ModuleDict({"a": models.Stack(), "b": models.Stack()}), models.features()

    def loss():
        return (both["a"](x) - both["b"](x)).square().mean()

    exact = gradient(both, loss)
    altopt.vcas.apply(both["a"]).set_ratios(act=0.5, weight=0.5)
    altopt.vcas.apply(both["b"]).set_ratios(act=0.8, weight=0.3)
    assert_unbiased(draws(both, loss, 100), exact)


@on("reference", "cpp", "cuda")
def test_error_falls_as_one_over_root_n(variant, either_way):
    model, loss = own(depth=1, device=variant.device)
    exact = gradient(model, loss)
    altopt.vcas.apply(model, backend=variant.name).set_ratios(act=0.45, weight=0.5)
    sampled = draws(model, loss, count := 512)
    assert_unbiased(sampled, exact)
    errors = torch.cat([sampled[name] - exact[name].flatten() for name in exact], dim=1)
    one, *more = (errors.view(-1, n, errors.shape[1]).mean(1).square().sum(1).mean().sqrt() for n in (1, 4, count // 8))
    assert [float(one / each) for each in more] == pytest.approx([2, (count // 8) ** 0.5], rel=0.3)


@on("triton")
def test_triton_gives_those_same_gradients_draw_for_draw(variant, either_way):
    def sampled(backend, device):
        torch.manual_seed(0)
        model, loss = own(depth=1, device=device)
        altopt.vcas.apply(model, backend=backend).set_ratios(act=0.45, weight=0.5)
        return draws(model, loss, 16)

    torch.testing.assert_close(sampled(*variant), sampled("cpp", "cpu"), rtol=1e-4, atol=1e-6, check_device=False)


@pytest.mark.parametrize("ratios", [{"act": 0.45}, {"weight": 0.5}], ids=["samples", "rows"])
def test_a_missing_scale_fails(monkeypatch, request, ratios):
    select_backend.cache_clear()  # It keeps the functions that it has found.
    request.addfinalizer(select_backend.cache_clear)
    model, loss = own(depth=1)
    exact = gradient(model, loss)
    altopt.vcas.apply(model, backend="reference").set_ratios(**ratios)
    monkeypatch.setattr(
        reference, "gather_rows", lambda rows, scale, out, real=reference.gather_rows: real(rows, None, out)
    )
    with pytest.raises(AssertionError, match="biased"):
        assert_unbiased(draws(model, loss, 64), exact)
