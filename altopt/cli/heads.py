"""The memory of a head that works in chunks, altopt's or TRL's. Both read values, so neither can be traced."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from altopt.cli.counter import Counter
from altopt.cli.narrow import slab_bytes
from altopt.head.chunks import SLAB_VALUES, chunk_height
from altopt.head.handle import fused_heads_in
from altopt.low_rank.geometry import projected_geometry
from altopt.low_rank.handle import handles_in
from altopt.low_rank.subspace import search_bytes
from altopt.optim.backward_pass import call_when_backward_ends

_TRL_TOKENS, _TRL_WORDS = 4096, 32768
_TRL_CPU_COPIES = 4.5, 7.25
"""Without Triton, TRL holds this many fp32 copies of a tile in its forward pass, and in its backward pass."""


class HeadNeeds(NamedTuple):
    """Bytes beside the head's gradient, in the order of time."""

    forward: int
    between: int
    backward: int
    rest_of_backward: int = 0
    at_the_end: int = 0


def chunked_head(model: Any, optimizer: Any, tokens: int, in_trl: bool, autocast: bool) -> HeadNeeds | None:
    """None if the model computes its own loss."""
    is_fused = any(not each.obstacle() for each in fused_heads_in(model))
    if not (is_fused or in_trl):
        return None
    weight = model.get_output_embeddings().weight
    size, words = 2 if autocast else weight.element_size(), len(weight)
    wide_gradient = 4 * weight.numel() * weight.requires_grad
    wide_copy = wide_gradient * (weight.dtype is not torch.float32)
    if not is_fused:
        height = min(tokens, _TRL_TOKENS)
        copies = (int(4 * each * height * min(words, _TRL_WORDS)) * weight.is_cpu for each in _TRL_CPU_COPIES)
        forward, backward = (size * height * _TRL_WORDS + each for each in copies)
        return HeadNeeds(forward, 0, backward + wide_copy)
    height = chunk_height(tokens, words, weight.numel())
    chunk, hidden = size * height * words, 2 * size * tokens * weight.shape[1]
    kept = hidden + chunk * (height == tokens and weight.requires_grad)
    if any(weight in handle.params for handle in handles_in(model)):
        # A refresh needs the most. That of a tied head waits until the embedding has its gradient too.
        geometry = next(projected_geometry(slot) for slot in optimizer.slots() if slot.param is weight)
        projection = 4 * words * geometry.rank + (slab := slab_bytes(weight, size))
        refresh = hidden + chunk + slab * (height < tokens) + search_bytes(words, geometry.width, geometry.rank)
        refresh += 4 * min(height * words, SLAB_VALUES) * (size < 4)  # A search multiplies in fp32.
        if weight is not model.get_input_embeddings().weight:
            return HeadNeeds(hidden + chunk + projection, kept, refresh)
        cast = (projection - slab if slab else size * weight.numel()) * (size != weight.element_size())
        return HeadNeeds(hidden + chunk + projection, kept, kept, kept + cast, refresh + cast)
    if height == tokens or not weight.requires_grad:
        return HeadNeeds(hidden + chunk, kept, kept)
    if in_trl:  # The tokens' weights are not known before the backward pass.
        return HeadNeeds(hidden + chunk, kept, hidden + chunk + wide_copy)
    return HeadNeeds(hidden + chunk + wide_gradient, hidden + wide_gradient, hidden + wide_copy)


def loss_of_stand_in(model: Any, ids: Tensor, needs: HeadNeeds, counter: Counter) -> Tensor:
    """The head gets a single token, so that every gradient is there. `counter` is told of the rest."""
    held = 0

    def hold(*sizes: int) -> None:
        nonlocal held
        for size in sizes:
            counter.hold_logits(size - held)
            held = size

    def begin_backward(_: Tensor) -> None:
        hold(needs.backward)
        call_when_backward_ends(lambda: hold(needs.at_the_end, 0))

    def one_token(_: Any, args: tuple[Tensor]) -> Tensor:
        hold(needs.forward, needs.between)
        args[0].register_hook(lambda _: hold(needs.rest_of_backward))
        return args[0][:1, :1]

    with model.get_output_embeddings().register_forward_pre_hook(one_token):
        loss = model(ids).logits.sum()
    loss.register_hook(begin_backward)
    return loss
