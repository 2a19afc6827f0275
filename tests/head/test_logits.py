"""Whatever a script does with `outputs.logits`, it gets the values and gradients of the model's own head."""

import copy
import logging
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional

import altopt
from tests.head.models import Formed, assert_alike, assert_like_its_own, batch, gradients, own_loss
from tests.head.test_losses import with_bias_and_cap
from tests.low_rank.models import VOCABULARY, galore, language_model, run
from tests.training import relative_error

TARGETS = batch(1)["input_ids"]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor

    @staticmethod
    def backward(ctx, grad):
        return -grad


def entropy_of(logits, **options):
    return functional.cross_entropy(
        logits.reshape(-1, VOCABULARY), TARGETS.flatten()[: logits[..., 0].numel()], **options
    )


def shifted(logits):
    return functional.cross_entropy((logits[:, :-1] / 2).reshape(-1, VOCABULARY), TARGETS[:, 1:].flatten())


def weighted(logits):
    return functional.cross_entropy(logits[3], TARGETS[3], reduction="none") @ torch.linspace(-1, 1, 16)


def written_to(logits):
    view, earlier = logits.view(-1, VOCABULARY), logits * 1
    logits[..., 3] = -5
    return functional.cross_entropy(view, TARGETS.flatten()) + 2 * earlier.sin().mean()


def hooked(logits):
    logits.register_hook(lambda grad: 3 * grad)
    return 0


USES = {
    "distillation": lambda logits: functional.kl_div(
        logits.log_softmax(-1), torch.ones_like(logits) / 61, reduction="sum"
    ),
    "smoothing": lambda logits: entropy_of(logits, label_smoothing=0.1),
    "class weights": lambda logits: entropy_of(logits, weight=torch.arange(61.0)),
    "channels first": lambda logits: functional.cross_entropy(logits.mT, TARGETS),
    "some words": lambda logits: functional.cross_entropy(logits[0, :, :50], TARGETS[0] % 50),
    "negated": lambda logits: functional.cross_entropy(logits[0] * -1, TARGETS[0]),
    "detached": lambda logits: functional.cross_entropy(logits[0].detach(), TARGETS[0]),
    "a function": lambda logits: functional.cross_entropy(Reversed.apply(logits)[0], TARGETS[0]),
    "a write": written_to,
    "a hook": hooked,
}


def with_own_loss(use):
    def loss(model):
        outputs = model(**batch())
        return outputs.loss + use(outputs.logits)

    return loss


@pytest.mark.parametrize("build", [language_model, with_bias_and_cap])
@pytest.mark.parametrize("use", USES)
def test_a_loss_that_reads_the_logits(build, use):
    if use == "a write":  # Autograd forbids a write to what the model's own loss has kept.
        assert_like_its_own(build(), lambda model: written_to(model(**batch()).logits))
    else:
        assert_like_its_own(build(), with_own_loss(USES[use]))


@pytest.mark.parametrize("use", [shifted, weighted])
def test_a_scripts_own_cross_entropy_is_fused_too(use):
    assert not assert_like_its_own(with_bias_and_cap(), with_own_loss(use)).has_logits


def test_a_projected_head_gets_the_gradient_of_a_read():
    def train(is_fused):
        model = language_model()
        altopt.low_rank_backward(model, optimizer := galore(model, gap=10, options={"eps": 1e-4}))
        run(model, optimizer, 1)
        if is_fused:
            altopt.fuse_head(model)
        return run(model, optimizer, 2, loss=lambda model, _: with_own_loss(USES["smoothing"])(model))

    assert relative_error(train(True), train(False)) < 1e-3


def test_the_gradient_of_the_logits_themselves():
    def results(model):
        first, second = model(**batch()), model(**batch())
        first.logits.retain_grad(), first.loss.backward()
        return [first.logits.grad, *torch.autograd.grad(second.loss, second.logits)]

    expected = results(model := language_model())
    with altopt.fuse_head(model):
        assert_alike(results(model), expected)


def in_inference_mode(logits):
    with torch.inference_mode():
        return logits[1:].float() + 0


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
        lambda logits: torch.tensor(logits[0].tolist()),
        lambda logits: pickle.loads(pickle.dumps(logits)),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: torch.cat([logits, logits]).double(),
        lambda logits: logits.data.argmax(-1),
        in_inference_mode,
        torch.compile(lambda logits: logits.sin(), backend="aot_eager"),
    ],
)
def test_reading_after_backward(read):
    model = language_model()
    expected = read(model(**batch()).logits)
    with altopt.fuse_head(model):
        (outputs := model(**batch())).loss.backward()
    torch.testing.assert_close(read(outputs.logits), expected)
    assert repr(outputs.logits.detach()) == repr(outputs.logits.detach().clone() + 0)


@pytest.mark.parametrize("method", ["galore_adamw", "adamw_8bit", "torch's fused", "through data"])
def test_a_first_read_after_a_step_is_an_error(method):
    model = language_model()
    if "adamw" in method:
        step = altopt.prepare(model, 1e-3, method=method).step
    else:
        altopt.fuse_head(model)
        step = torch.optim.AdamW(model.parameters(), fused=True).step
    read, unread = model(**batch()), model(**batch())
    values = read.logits + 0
    unread.loss.backward()
    model.lm_head.weight.data.mul_(0.999) if method == "through data" else step()
    assert torch.equal(read.logits, values)
    assert unread.logits.shape == values.shape
    with pytest.raises(RuntimeError, match=r"before optimizer\.step\(\), or pass fused_head=False"):
        unread.logits.argmax(-1)


@pytest.mark.parametrize("keep", [lambda logits: logits.detach().cpu().float(), lambda logits: logits[:, 1:].data])
def test_detached_logits_outlast_the_step(keep):
    optimizer = altopt.prepare(model := language_model(), 1e-3)
    kept = keep((outputs := model(**batch())).logits)
    outputs.loss.backward(), optimizer.step()
    torch.testing.assert_close(kept, keep(language_model()(**batch()).logits))


def test_evaluation_generation_and_calls_without_labels_are_untouched():
    model = language_model()
    altopt.prepare(model, 1e-3)
    with torch.no_grad():
        evaluated = model(**batch())
        assert torch.equal(evaluated.loss, own_loss(language_model()))
    assert type(evaluated.logits) is type(model(TARGETS).logits) is torch.Tensor
    assert torch.equal(*(each.generate(TARGETS[:1], max_new_tokens=3) for each in (model, language_model())))
    assert type(model.requires_grad_(False)(**batch()).logits) is torch.Tensor


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_model_that_is_compiled_whole_keeps_its_own_head(fullgraph, caplog):
    torch.compiler.reset()
    model = language_model(tied=True)
    expected = gradients(copy.deepcopy(model))
    if not fullgraph:
        model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    compiled = torch.compile(model, backend="eager", fullgraph=fullgraph)
    with caplog.at_level(logging.INFO, "altopt"):
        altopt.prepare(compiled, 1e-3, method="adamw_8bit")
    assert "keeps its own head, since torch.compile" in caplog.text
    assert type(compiled(**batch()).logits) is torch.Tensor
    assert_alike(gradients(compiled), expected)


def hooks_of(model):
    return [key for each in model.modules() for key in (*each._forward_hooks, *each._forward_pre_hooks)] + [
        name for each in model.modules() for name in vars(each) if name == "__getstate__"
    ]


def test_copies_are_plain_and_restore_leaves_nothing_even_after_an_interruption():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = language_model()
    altopt.prepare(model, 1e-3)
    with model.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        own_loss(model)
    assert not hooks_of(copy.deepcopy(model)) + hooks_of(pickle.loads(pickle.dumps(model)))
    assert not hooks_of(altopt.restore(model))


def with_an_adapter_on_the_head():
    return get_peft_model(language_model(), LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False))


def with_a_loss_of_its_own():
    model = language_model()
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (language_model, "the fused head is on"),
        (with_an_adapter_on_the_head, "keeps its own head, since its head is a peft.tuners.lora.layer.Linear"),
        (with_a_loss_of_its_own, "keeps its own head, since its forward pass reads all logits, with pow"),
    ],
)
def test_the_logged_line_says_which_head_it_is(build, words, caplog):
    model = build()
    assert assert_like_its_own(model).has_logits == ("own" in words)
    caplog.clear()
    random = torch.get_rng_state()
    with caplog.at_level(logging.INFO, "altopt"):
        altopt.prepare(model, 1e-3, method="adamw_8bit")
    [line] = caplog.messages
    assert line.endswith(words)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random)


def test_a_model_that_reads_its_logits_says_so_once_and_keeps_its_own_head(caplog):
    model = with_a_loss_of_its_own()
    with altopt.fuse_head(model):
        _, second = model(**batch()), model(**batch())
    assert type(second.logits) is torch.Tensor
    assert len([line for line in caplog.messages if "keeps its own head" in line]) == 1


def test_the_option_and_bad_input():
    altopt.prepare(model := language_model(), 1e-3, fused_head=False)
    with Formed() as formed:
        own_loss(model)
    assert formed.has_logits
    with altopt.fuse_head(model), pytest.raises(ValueError, match="on already"):
        altopt.fuse_head(model)
    with pytest.raises(ValueError, match="needs one of transformers' causal language models, not Linear"):
        altopt.prepare(layer := nn.Linear(80, 80), 1e-3, fused_head=True)
    altopt.prepare(layer, 1e-3)
    with pytest.raises((TypeError, ValueError), match="fused_head"):
        altopt.prepare(language_model(), 1e-3, fused_head="no")
