"""The pieces of a Hugging Face causal language model, found from its own forward pass.

The model's `forward` runs with stand-ins for its blocks. They note the arguments that each block would get, so masks,
rotations and scales are the model's own, whatever its family.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from altopt._compat import FORWARD_BEFORE_ACCELERATE, tree_flatten
from altopt.local.pieces import PROBE_LENGTH, Block, Pieces, evaluating, first_of, in_turn, refusal, run_block, table_of
from altopt.models.kinds import output_embeddings


class _Call(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None

    @property
    def hidden(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("hidden_states")

    def other_tensors(self) -> list[Tensor]:
        given = [*self.args[1:], *(value for key, value in self.kwargs.items() if key != "hidden_states")]
        leaves, _ = tree_flatten([dict(each) if isinstance(each, Mapping) else each for each in given])
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def on(self, hidden: Tensor) -> Tensor:
        if self.args:
            return first_of(self.module(hidden, *self.args[1:], **self.kwargs))
        return first_of(self.module(**self.kwargs | {"hidden_states": hidden}))


class _LastBlockReached(BaseException):
    """It is raised to end a forward pass before its head."""


class _StandIn(nn.Module):
    def __init__(self, block: nn.Module, answer: Callable[[_Call], Any]) -> None:
        super().__init__()
        vars(self).update(block=block, answer=answer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["block"], name)  # Models read such things as a layer's kind of attention.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.answer(_Call(self.block, args, kwargs))


class TracedPieces(Pieces):
    _text_config: Any = None  # Pickles of release 0.1.0 have none.

    def __init__(self, model: Any) -> None:
        config, name = model.config.get_text_config(), type(model).__name__
        if model.config.is_encoder_decoder or (output_layer := output_embeddings(model)) is None:
            raise ValueError(f"{name} is not a causal language model with a head; load it with AutoModelForCausalLM")
        limit = getattr(config, "max_position_embeddings", None) or 0  # XLNet says -1 for no limit.
        self.model, self.max_length = model, limit if limit > 0 else math.inf
        self.input_vocabulary = len(table := table_of(model.get_input_embeddings(), "the token embedding"))
        length = int(min(PROBE_LENGTH, self.max_length))
        ids = (3 + torch.arange(2 * length, device=table.device).view(2, length)) % self.input_vocabulary
        mask = torch.ones_like(ids, dtype=torch.bool)
        mask[1, -1] = False
        self._options = {"use_cache": False, "return_dict": True}
        self._text_config = config
        self._refuse_other_losses()
        if getattr(config, "output_router_logits", False):
            self._options["output_router_logits"] = False
        with evaluating(model), torch.autocast(table.device.type, enabled=False):
            calls, logits = self._trace(ids, mask)
            members = {member for member in self._list if any(call.module is member for call in calls)}
            at = [index for index, call in enumerate(calls) if call.module in members]
            parts = calls[: at[0]], [calls[index] for index in at], calls[at[-1] + 1 :]
            inputs, blocks, head = ([call.module for call in part] for part in parts)
            super().__init__(model, inputs, blocks, head, output_layer)
            self._lengths = [len(call.output) if isinstance(call.output, tuple | list) else 0 for call in parts[1]]
            """The length of the tuple that each block returns, or 0 for a bare tensor."""
            self._head_is_a_chain = _is_a_chain(calls[at[-1] :], logits)
            self._check(parts[1], ids, mask, logits)

    def start(self, inputs: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Block]]:
        self._refuse_other_losses()  # One may have been switched on since.
        calls = self._block_calls(inputs, mask)
        return calls[0].hidden, [functools.partial(run_block, call.module, call.on) for call in calls]

    def _refuse_other_losses(self) -> None:
        """A balancing loss pools the routers of all blocks, so no stage could know its gradient when it steps."""
        config, reason = self._text_config, "local learning trains on the cross-entropy alone, and would drop"
        weight = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None))
        if getattr(config, "output_router_logits", False) and weight != 0:
            raise ValueError(
                f"{reason} the routers' balancing loss; to do without it, set config.output_router_logits to False"
            )
        if getattr(config, "z_loss_coefficient", None):
            raise ValueError(f"{reason} the z-loss; to do without it, load the model with z_loss_coefficient=0.0")

    def _block_calls(self, inputs: Tensor, mask: Tensor | None) -> list[_Call]:
        calls: list[_Call] = []
        with contextlib.suppress(_LastBlockReached):
            self._without_blocks(inputs, mask, calls, None)
        if len(calls) != len(self.blocks):
            raise refusal(self.model, "it skips blocks in training; switch its layer drop off")
        if any(each.requires_grad for call in calls for each in call.other_tensors()):
            raise refusal(self.model, "its blocks take a second input that needs a gradient")
        return calls

    def logits(self, hidden: Tensor) -> Tensor:
        if self._head_is_a_chain:
            return in_turn(self.head, hidden)
        ids = hidden.new_ones(len(hidden), 1, dtype=torch.long)  # Rows of one token need no mask.
        return self._without_blocks(ids, None, [], hidden[:, None])[:, 0]

    def _forward(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        mask = None if mask is None else mask.long()
        return _forward_of(self.model)(input_ids=ids, attention_mask=mask, **self._options).logits

    def _without_blocks(
        self, ids: Tensor, mask: Tensor | None, calls: list[_Call], last_output: Tensor | None
    ) -> Tensor:
        def answer(call: _Call) -> Any:
            calls.append(call)
            is_last, length = len(calls) == len(self.blocks), self._lengths[len(calls) - 1]
            if is_last and last_output is None:
                raise _LastBlockReached
            hidden = call.hidden if last_output is None else last_output
            return (hidden, *[None] * (length - 1)) if length else hidden

        blocks = list(self._list)
        try:
            for index, block in enumerate(blocks):
                self._list[index] = _StandIn(block, answer)
            return self._forward(ids, mask)
        finally:
            for index, block in enumerate(blocks):
                self._list[index] = block

    def _trace(self, ids: Tensor, mask: Tensor) -> tuple[list[_Call], Tensor]:
        """The outermost calls that hold no block, and the logits. The blocks are the largest list that is called."""
        try:
            with _calls_in(self.model) as every:
                logits = self._forward(ids, mask)
        except RuntimeError as error:
            raise refusal(self.model, f"its own forward pass fails on a padded batch ({error})") from error
        called = {call.module for _, call in every}
        lists = [each for each in self.model.modules() if isinstance(each, nn.ModuleList) and called & set(each)]
        if not lists:
            raise refusal(self.model, "its forward pass goes through no nn.ModuleList")
        self._list = max(lists, key=lambda each: sum(param.numel() for param in each.parameters()))
        around = {each for each in self.model.modules() if any(inner is self._list for inner in each.modules())}
        return [call for callers, call in every if call.module not in around and around.issuperset(callers)], logits

    def _check(self, blocks: list[_Call], ids: Tensor, mask: Tensor, logits: Tensor) -> None:
        other_ends = torch.cat([ids[:, :-1], (ids[:, -1:] + 1) % self.input_vocabulary], dim=1)
        if self.differ(self._forward(other_ends, mask)[0, :-1], logits[0, :-1]):
            raise ValueError(f"{type(self.model).__name__} is not causal: each token sees the next, which is its label")
        if not all(isinstance(call.hidden, Tensor) and call.hidden.shape[:-1] == ids.shape for call in blocks):
            raise refusal(self.model, "its blocks do not take hidden states of the shape (rows, tokens, width) first")
        self.widths, self.classes = [call.hidden.shape[-1] for call in blocks], logits.shape[-1]
        try:
            calls = self._block_calls(ids, mask)
            given = [len(call.other_tensors()) for call in calls]
            ours = self.logits(in_turn([call.on for call in calls], calls[0].hidden).flatten(0, 1)).view(logits.shape)
        except (AttributeError, IndexError, RuntimeError, TypeError) as error:
            raise refusal(self.model, f"they do not run apart ({error})") from error
        if self.differ(ours[mask], logits[mask]):
            raise refusal(self.model, "run one after the other, they do not give its own logits")
        if given != [len(call.other_tensors()) for call in calls]:
            raise refusal(
                self.model, "they hand each other tensors beside the hidden states, such as shared keys and values"
            )


def _forward_of(model: Any) -> Callable[..., Any]:
    """The model's `forward` without Accelerate's autocast, or its base class's if it takes too few arguments."""
    if _takes_our_options(type(model).forward):
        return vars(model).get(FORWARD_BEFORE_ACCELERATE, model)
    base: Any = next(each for each in type(model).__mro__ if each.__module__.startswith("transformers."))
    return functools.partial(base.forward, model)


@functools.cache
def _takes_our_options(forward: Callable[..., Any]) -> bool:
    own = inspect.signature(forward).parameters
    return "use_cache" in own or any(each.kind is each.VAR_KEYWORD for each in own.values())


def _is_a_chain(calls: list[_Call], logits: Tensor) -> bool:
    """Whether each call takes just what the one before gave, and nothing scales or caps the logits."""
    given = [first_of(call.output) for call in calls]
    taken = [*(call.args[0] if len(call.args) == 1 and not call.kwargs else None for call in calls[1:]), logits]
    pairs = zip(given, taken, strict=True)
    if not all(torch.is_tensor(a) and torch.is_tensor(b) and a.data_ptr() == b.data_ptr() for a, b in pairs):
        return False
    return torch.equal(in_turn([call.module for call in calls[1:]], given[0]), logits)  # Something may work in place.


@contextlib.contextmanager
def _calls_in(model: nn.Module) -> Iterator[list[tuple[list[nn.Module], _Call]]]:
    """Yields a list that gets each call of a module as it ends, with the modules that it came from."""
    calls: list[tuple[list[nn.Module], _Call]] = []
    running: list[nn.Module] = []

    def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        running.pop()
        calls.append((list(running), _Call(module, args, kwargs, output)))

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: running.append(module)))
            hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
        yield calls
