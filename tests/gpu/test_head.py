"""The fused head on a GPU, where it cannot leave the unlabelled tokens out."""

import pytest
import torch

import altopt
from altopt.head import chunks
from tests.head.models import assert_alike, batch, gradients
from tests.low_rank.models import VOCABULARY, galore, language_model
from tests.variants import on

pytestmark = [pytest.mark.gpu(needs=1), pytest.mark.filterwarnings("ignore:Synchronization debug mode")]


@on("triton", "cuda")
@pytest.mark.parametrize("is_projected", [False, True])
def test_a_steady_step_has_the_models_own_gradients_and_never_waits(variant, is_projected, monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_VALUES", 20 * VOCABULARY)
    model, inputs = language_model(tied=True).cuda(), {key: value[:3].cuda() for key, value in batch().items()}
    if is_projected:
        altopt.low_rank_backward(model, optimizer := galore(model))
        model(**inputs).loss.backward(), optimizer.step(), optimizer.zero_grad()
    expected = gradients(model, lambda model: model(**inputs).loss)
    altopt.fuse_head(model, backend=variant.name)
    model.model.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    try:
        found = gradients(model, lambda model: model(**inputs).loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_alike(found, expected)


def test_with_every_label_ignored_the_gradients_are_zero():
    model, ids = language_model().cuda(), batch()["input_ids"][:2].cuda()
    altopt.fuse_head(model)
    loss, *grads = gradients(model, lambda model: model(ids, labels=torch.full_like(ids, -100)).loss)
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


@pytest.mark.gpu(needs=2)
def test_logits_that_move_to_another_gpu_stay_unformed_until_they_are_read():
    model, ids = language_model().cuda(), batch()["input_ids"][:2].cuda()

    def loss(model):
        outputs = model(ids, labels=ids)
        logits = outputs.logits.to("cuda:1")
        assert type(logits) is torch.Tensor or not logits.lazy.is_formed
        return outputs.loss + torch.nn.functional.cross_entropy(logits[0], ids[0].to("cuda:1")).to("cuda:0")

    expected = gradients(model, loss)
    altopt.fuse_head(model)
    assert type(model(ids, labels=ids).logits.to("cuda:1")) is not torch.Tensor
    assert_alike(gradients(model, loss), expected)
