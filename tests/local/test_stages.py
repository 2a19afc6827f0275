"""Stages of several blocks, logits in chunks, and settings as dataclasses."""

import copy
import dataclasses

import pytest
import torch

import altopt
from altopt.head import chunks
from altopt.local import ForwardForwardConfig, SyntheticGradientsConfig
from tests.local.memory import peak_saved_bytes
from tests.local.models import (
    LAYOUTS,
    VOCABULARY,
    changed,
    counting,
    each_layout,
    each_method,
    gradients_at_steps,
    hugging_face,
    logits_of,
    make,
    nano,
    padded,
    task_loss,
    weights,
)


@each_layout
def test_one_stage_is_backpropagation(layout):
    model, batch = LAYOUTS[layout](), counting()
    twin, method = copy.deepcopy(model), make("mlp", model, blocks_per_stage=3, max_grad_norm=None)
    seen = gradients_at_steps(method)
    method.step(batch)
    task_loss(logits_of(twin, batch), batch["input_ids"]).backward()
    torch.testing.assert_close(seen, {name: [param.grad] for name, param in twin.named_parameters()})


def test_gradients_flow_within_a_stage_and_not_between():
    method = make("mlp", nano(5), blocks_per_stage=3, weight_decay=0)
    before = weights(method.model)
    method.step(counting())  # The first prediction is zero.
    assert changed(method.model, before) == {name for name in before if name.startswith(("h.3", "h.4", "ln_f", "lm_"))}
    assert (len(method.optimizers), len(method.synthesizers)) == (4, 1)
    with pytest.raises(ValueError, match="blocks_per_stage"):
        make("mlp", nano(5), blocks_per_stage=1).load_state_dict(method.state_dict())


@each_method
def test_memory_follows_the_size_of_a_stage(kind):
    one, two, four = (peak_saved_bytes(make(kind, nano(8), blocks_per_stage=n).step, counting()) for n in (1, 2, 4))
    assert 1.4 * one < two < four / 1.4


@each_method
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_chunks_of_logits_give_the_same_gradients_and_each_label_is_read_once_a_stage(kind, family, monkeypatch):
    model, seen, sizes, kernel = hugging_face(family), [], [], chunks.softmax_gradient
    monkeypatch.setattr(chunks, "softmax_gradient", lambda *job: (sizes.append(len(job[1].products)), kernel(*job)))
    for most in (1 << 24, 5 * VOCABULARY):
        monkeypatch.setattr(chunks, "_CHUNK_VALUES", most)
        method = make(kind, copy.deepcopy(model), blocks_per_stage=2)
        seen.append(gradients_at_steps(method))
        sizes.clear()
        method.step(padded())
    torch.testing.assert_close(*seen)
    assert max(sizes) <= 5
    assert sum(sizes) == (padded()["attention_mask"][:, 1:].sum() * (2 if kind == "head" else 1))


def test_settings_are_dataclasses():
    config = SyntheticGradientsConfig(main_learning_rate="1e-3", blocks_per_stage="2")
    method = altopt.SyntheticGradients(nano(), dataclasses.replace(config, synthesizer="head"))
    assert (method.config.main_learning_rate, method.config.prediction_rate_scale) == (1e-3, 1)
    assert altopt.SyntheticGradients(nano(), dataclasses.asdict(method.config)).config == method.config
    with pytest.raises(ValueError, match="blocks_per_stage must be an integer, at least 1"):
        ForwardForwardConfig(blocks_per_stage=0)
    with pytest.raises(TypeError, match="a ForwardForwardConfig, not SyntheticGradientsConfig"):
        altopt.ForwardForward(nano(), config)
