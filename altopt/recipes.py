"""`prepare`, and the one table of methods, with their options and defaults, that every way in builds from."""

import contextlib
import logging
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from altopt._warnings import AltoptWarning
from altopt.galore import AdamW8bit, GaLoreAdamW, galore_param_groups
from altopt.head.handle import IS_COMPILED, FusedHead, check_has_a_head, fused_heads_in, language_models_in
from altopt.lora import ScaledAdamW, ScaledSGD, lora_param_groups
from altopt.lora.pairing import factor_name
from altopt.low_rank.geometry import geometry_of
from altopt.low_rank.handle import handles_in, low_rank_backward
from altopt.models.kinds import is_compiled, unwrapped_model
from altopt.models.matrices import embedding_weights, filled_groups
from altopt.muon import Muon, muon_param_groups
from altopt.narrow.model import (
    Narrowing,
    check_none_was_replaced,
    describe,
    make_float,
    make_narrow,
    make_plain,
    narrow_weights_of,
)
from altopt.optim.in_backward import step_in_backward, steppers_on
from altopt.optim.optimizer import RuleOptimizer
from altopt.optim.options import check_choice, check_flag
from altopt.optim.slots import WHAT_WORKS, Group

_log = logging.getLogger("altopt")
_prepared = weakref.WeakSet[nn.Module]()


class Recipe(NamedTuple):
    optimizer: Callable[..., RuleOptimizer]
    options: tuple[str, ...]
    groups: Callable[..., list[Group]]
    group_options: tuple[str, ...] = ()
    tuned: Mapping[str, Any] = {}
    """Where `prepare`'s defaults differ from those of the class and of the function for its groups."""
    settings: tuple[str, ...] = ("weight_decay", "betas", "eps")
    """Those of AdamW's arguments that it takes beside `lr`. A Trainer has them in its `TrainingArguments`."""

    @property
    def projects(self) -> bool:
        return "rank" in self.group_options


def _projected_muon_groups(model: nn.Module, **options: Any) -> list[Group]:
    """GaLore's groups. The tables keep AdamW, projected or not, as does all that is not projected."""
    groups, tables = galore_param_groups(model, **options), set(embedding_weights(model))
    return [group | {"use_muon": "rank" in group and not tables.issuperset(group["params"])} for group in groups]


_COMMON = ("stochastic_rounding", "backend")
_EIGHT_BIT = ("min_8bit_size", "percentile_clipping", "is_paged", *_COMMON)
_PROJECTION = ("rank", "update_proj_gap", "scale", "proj_type", "refresh", "target_modules", "embeddings", "lr")
_GALORE = galore_param_groups, (*_PROJECTION, "residual", "residual_limiter")
_TUNED_GALORE = {"rank": 64, "scale": "auto", "update_proj_gap": "auto", "embeddings": "project"}
_GALORE_MUON = ("state_bits", "momentum", "nesterov", *_COMMON), _projected_muon_groups, _PROJECTION
_MUON = ("state_bits", "momentum", "nesterov", "ns_coefficients", "ns_steps", "ns_dtype", "embeddings", *_COMMON)
_SCALED_ADAMW = ("correct_bias", "simultaneous", "state_bits", "optimizer_reg", *_COMMON)
_LORA = lora_param_groups, ("b_lr_ratio",)
METHODS = {
    "galore_muon": Recipe(Muon, *_GALORE_MUON, _TUNED_GALORE | {"momentum": 0.8}),
    "galore_adamw_8bit": Recipe(AdamW8bit, _EIGHT_BIT, *_GALORE, _TUNED_GALORE),
    "galore_adamw": Recipe(GaLoreAdamW, ("correct_bias", *_COMMON), *_GALORE, _TUNED_GALORE),
    "adamw_8bit": Recipe(AdamW8bit, _EIGHT_BIT, lambda model: filled_groups(model, {}, [{}])),
    "muon": Recipe(Muon, _MUON, muon_param_groups, ("target_modules", "adjust_lr_fn", "lr")),
    "scaled_adamw": Recipe(ScaledAdamW, _SCALED_ADAMW, *_LORA),
    "scaled_sgd": Recipe(ScaledSGD, ("optimizer_reg", *_COMMON), *_LORA, settings=("weight_decay",)),
}
DEFAULT_METHOD = "galore_muon"
ADAMW_SETTINGS = {"weight_decay": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8}
BACKWARD_PASSES = ("low_rank_backward", "step_in_backward")
SWITCHES = (*BACKWARD_PASSES, "fused_head")
NARROW_OPTIONS = ("weight_bits", "master_folder")
_IN_A_TRAINER = {"lr": "learning_rate", "betas": "adam_beta1 and adam_beta2", "eps": "adam_epsilon"}


def prepare(model: nn.Module, lr: float, *, method: str = DEFAULT_METHOD, **options: Any) -> RuleOptimizer:
    """Set `model` up for one of altopt's methods, and return its optimizer. The training loop does not change.

    >>> import altopt, torch
    >>> model = torch.nn.TransformerEncoderLayer(128, 4, 512)
    >>> optimizer = altopt.prepare(model, lr=1e-4)
    >>> model(torch.randn(8, 2, 128)).square().mean().backward()
    >>> optimizer.step()
    >>> model = altopt.restore(model)

    The default method trains every weight, and forms no whole gradient of a linear layer or an embedding. Norms and
    biases do not decay. A causal language model gets the fused head, unless `fused_head=False`.
    The logger "altopt" gets one line that says what was built.

    Args:
        lr: The rate that you would give AdamW; for "scaled_sgd", that which you would give SGD.
        method: "galore_muon", "galore_adamw_8bit", "galore_adamw", "adamw_8bit", "muon", "scaled_adamw" or
            "scaled_sgd".
        options: `weight_decay`, `betas` and `eps`, as for AdamW; and the method's own, such as `rank` (64).
            With `weight_bits=4` or `8` the device holds only codes of the projected weights, as after `quantize`.
            With `step_in_backward=True`, `accumulation_steps` is the number of backward passes in a step.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"prepare takes the model first, not {type(model).__name__}")
    check_choice("method", method, tuple(METHODS))
    settings = {key: options.pop(key, ADAMW_SETTINGS[key]) for key in METHODS[method].settings}
    window = options.pop("accumulation_steps", 1) if options.get("step_in_backward") else 1
    obstacle = IS_COMPILED if is_compiled(model) else None
    model, choice = unwrapped_model(model), choose({"method": method, **options}, in_a_trainer=False)
    spared = {param: Placement({"weight_decay": 0.0}) for param in never_decaying(model)}
    optimizer = build(choice, model, {"lr": lr, **settings}, spared, with_frozen=True)
    if choice.backward == "step_in_backward":
        step_in_backward(optimizer, window)
    elif choice.backward:
        low_rank_backward(model, optimizer)
    start_fused_head(choice, model)
    _prepared.update(each for each in model.modules() if any(p.requires_grad for p in each.parameters(recurse=False)))
    log_what_was_built(choice, model, optimizer, obstacle)
    return optimizer


def restore(model: nn.Module) -> nn.Module:
    """Undo `prepare`, and return the model: a plain one again, with all that it has learned.

    It also ends `low_rank_backward`, `step_in_backward`, `fuse_head` and `quantize`, and does nothing to a model
    without these. One with narrow weights comes back on the host, since its floats might not fit on the device.
    """
    for weight in narrow_weights_of(model):
        weight.grad = None
    make_plain(switched_off(model))
    return model


def switched_off(model: nn.Module) -> nn.Module:
    """`restore`, but narrow weights stay narrow."""
    handles: set[Any] = {*handles_in(model), *(each for param in model.parameters() for each in steppers_on(param))}
    for handle in handles | fused_heads_in(model):
        handle.remove()
    _prepared.difference_update(model.modules())
    return model


class Choice(NamedTuple):
    """A method with its checked options."""

    method: str
    options: dict[str, Any]
    backward: str | None
    """One of `BACKWARD_PASSES`, or None for the ordinary one."""
    is_tuned: bool
    """Whether its defaults are `prepare`'s."""
    defaulted: frozenset[str]
    """The options that have `prepare`'s default, since the user did not set them."""
    fused_head: bool = False
    narrowing: Narrowing | None = None


def choose(options: Mapping[str, Any], *, tuned: bool = True, in_a_trainer: bool = True) -> Choice:
    """Check `options`, which may name a "method". With `tuned`, those that are not set get `prepare`'s defaults."""
    given = dict(options)
    check_choice("method", method := given.pop("method", DEFAULT_METHOD), tuple(METHODS))
    recipe, passes = METHODS[method], {key: given.pop(key) for key in SWITCHES if key in given}
    if narrowing := _narrowing(*(given.pop(key, None) for key in NARROW_OPTIONS)):
        _check_update_is_thin(method, given)
    # With `prepare`'s defaults there is one rate, and `scale` says how much faster the matrices move.
    known = [key for key in recipe.group_options + recipe.options if not (tuned and key == "lr")]
    for key in (key for key in given if key not in known):
        offered = [*known, *SWITCHES, *NARROW_OPTIONS * recipe.projects, *recipe.settings * (not in_a_trainer)]
        advice = f"it takes {', '.join(offered)}"
        if in_a_trainer and key in ("lr", *ADAMW_SETTINGS):
            advice = f"set {_IN_A_TRAINER.get(key, key)} in the TrainingArguments"
        elif owners := [name for name, other in METHODS.items() if key in other.options + other.group_options]:
            advice += f". For {key!r}, choose method={owners[0]!r}" * (key != "lr")
        raise TypeError(f"{method!r} has no option {key!r}; {advice}")
    for key, value in passes.items():
        check_flag(key, value)
    defaults = {**recipe.tuned, "fused_head": True} if tuned else {}
    if (tuned or narrowing) and recipe.projects and not given.get("residual") and not passes.get("step_in_backward"):
        defaults["low_rank_backward"] = True
    chosen = defaults | given | passes
    if len(backward := [key for key in BACKWARD_PASSES if chosen.pop(key, False)]) > 1:
        raise ValueError("low_rank_backward cannot be combined with step_in_backward, and needs none")
    if passes.get("low_rank_backward") and not recipe.projects:
        raise ValueError(f"{method!r} projects nothing, so it cannot take low_rank_backward")
    fused_head, defaulted = chosen.pop("fused_head", False), frozenset(defaults.keys() - {*given, *passes})
    return Choice(method, chosen, next(iter(backward), None), tuned, defaulted, fused_head, narrowing)


def _narrowing(bits: Any, folder: Any) -> Narrowing | None:
    if bits is None and folder is not None:
        raise ValueError("master_folder is for narrow weights, so it needs weight_bits=4 or 8")
    return None if bits is None else Narrowing.checked("weight_bits", bits, folder)


def _check_update_is_thin(method: str, options: Mapping[str, Any]) -> None:
    if not METHODS[method].projects or options.get("residual"):
        culprit = "residual=True" if METHODS[method].projects else repr(method)
        raise ValueError(
            f"narrow weights (weight_bits, altopt.quantize) need a projected update, which {culprit} does not make; "
            f"use method={DEFAULT_METHOD!r}"
        )


def parsed(text: str | None) -> dict[str, Any]:
    """Options from text such as "rank=16, target_modules=q_proj,v_proj, ns_coefficients=(2, -1.5, 0.5)"."""
    options: dict[str, Any] = {}
    for item in filter(None, (part.strip(", \t\n") for part in re.split(r""",(?=[\s'"]*\w+[\s'"]*=)""", text or ""))):
        key, equals, value = (part.strip().strip("'\"") for part in item.partition("="))
        is_list = key in ("target_modules", "ns_coefficients", "betas")
        if not (key and equals and value) or (not is_list and re.search("[=,]", value)):
            raise ValueError(f"options are key=value pairs with commas between them, and {item!r} is none")
        if key in options:
            raise ValueError(f"the options set {key} twice")
        if key == "target_modules":  # Brackets hold a list, unless they belong to a regular expression.
            options[key] = re.sub(r"""[\[\]'"]""", "", value) if re.fullmatch(r"""\[[\w\s.,'"-]*\]""", value) else value
        elif key == "master_folder":
            options[key] = value if _typed(value) is not None else None
        else:
            options[key] = tuple(map(_typed, re.findall(r"[^\s,;()\[\]]+", value))) if is_list else _typed(value)
    return options


def _typed(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return int(number) if (number := float(text)).is_integer() else number
    words = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}
    return words.get(text.lower(), text.removeprefix("torch."))


class Placement(NamedTuple):
    """What a caller asks for one parameter."""

    keys: Group
    """Group keys of its own, such as no decay."""
    origin: int = 0
    """Parameters of different origins never share a group."""


def never_decaying(model: nn.Module) -> set[Tensor]:
    """Vectors, and the norms and biases that have more dimensions."""
    return {
        param
        for path, module in model.named_modules()
        for name, param in module.named_parameters(path, recurse=False)
        if param.ndim < 2 or "bias" in name or re.search(r"(Layer|RMS)Norm", type(module).__name__)
    }


def build(
    choice: Choice,
    model: nn.Module,
    settings: Mapping[str, Any],
    placements: Mapping[Tensor, Placement],
    *,
    with_frozen: bool = False,
) -> RuleOptimizer:
    """The optimizer, given `lr` and AdamW's other `settings`. The model changes only if weights are to be narrow.

    `with_frozen` includes the frozen parameters, which then train once they thaw, as under torch's optimizers.
    """
    if not _prepared.isdisjoint(model.modules()):
        raise ValueError("the model has been prepared already; call altopt.restore(model) first")
    # Accelerate's launcher can switch FSDP1 on without a Trainer's arguments knowing.
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ValueError(f"FSDP1 flattens the parameters; {WHAT_WORKS}")
    if choice.fused_head and "fused_head" not in choice.defaulted:
        check_has_a_head(model)
    recipe, options, model = METHODS[choice.method], dict(choice.options), unwrapped_model(model)
    keeps_fp32 = recipe.optimizer in (AdamW8bit, Muon) and options.get("embeddings") is None
    group_options = {key: options.pop(key) for key in recipe.group_options if key in options}
    groups = _with_frozen_groups(recipe, model, group_options) if with_frozen else recipe.groups(model, **group_options)
    options |= {key: settings[key] for key in ("lr", *recipe.settings)}
    if recipe.optimizer is ScaledAdamW and options.get("correct_bias", True):
        options["eps"] /= 100  # It meets a damped gradient before bias correction, and so acts as AdamW's `eps` would.
    if recipe.optimizer is Muon:
        if not recipe.projects:
            check_choice("embeddings", embeddings := options.pop("embeddings", None), (None, "fp32", "8bit"))
            keeps_fp32 = embeddings != "8bit"
        adam = {key: options.pop(key) for key in ("betas", "eps")}
        for group in groups:
            group |= {} if group["use_muon"] else adam
    placements = dict(placements)
    for table in (each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)):
        keys, origin = placements.get(table, Placement({}))
        placements[table] = Placement(keys | {"state_bits": 32} if keeps_fp32 else keys, origin)
    with warnings.catch_warnings():
        if "rank" in choice.defaulted:
            warnings.filterwarnings("ignore", "rank .* is above the short side", AltoptWarning)
        optimizer = recipe.optimizer(_split(groups, placements, settings["lr"]), **options)
    replaced = store_as_chosen(choice, model)
    for group in optimizer.param_groups if replaced else ():
        group["params"] = [replaced.get(param, param) for param in group["params"]]
    return optimizer


def store_as_chosen(choice: Choice, model: nn.Module) -> dict[Tensor, Tensor]:
    """Make the projected weights narrow if that was chosen, and float those that train in another way.

    Returns the new parameters by the old.
    """
    recipe, narrow = METHODS[choice.method], narrow_weights_of(model := unwrapped_model(model))
    trained = [weight for weight in narrow if weight.requires_grad]
    if not (choice.narrowing or trained):
        return {}
    _check_update_is_thin(choice.method, choice.options)
    check_none_was_replaced(model)
    options = {key: choice.options[key] for key in recipe.group_options if key in choice.options}
    groups = _with_frozen_groups(recipe, model, options)
    projected = {param for group in groups if "rank" in group for param in group["params"]}
    backend = choice.options.get("backend", "auto")
    replaced = make_narrow(model, projected, choice.narrowing, backend) if choice.narrowing else {}
    return replaced | make_float(model, [weight for weight in trained if weight not in projected])


def _with_frozen_groups(recipe: Recipe, model: nn.Module, options: Mapping[str, Any]) -> list[Group]:
    """The groups that the model would get if nothing were frozen. Beside adapters or codes, what is frozen is plain."""
    if not any(factor_name(name) or not param.is_floating_point() for name, param in model.named_parameters()):
        with thawed(model):
            return recipe.groups(model, **options)
    groups = recipe.groups(model, **options)
    left_out = set[Tensor](model.parameters()).difference(*(group["params"] for group in groups))
    with thawed(model):
        [every] = filled_groups(model, {}, [{"use_muon": False} if recipe.optimizer is Muon else {}])
    return groups + [part for part in [_with_only(every, left_out)] if part["params"]]


def _split(groups: list[Group], placements: Mapping[Tensor, Placement], lr: float) -> list[Group]:
    """The groups, divided by placement. The largest part of each origin comes first, at that origin's index."""
    parts: list[tuple[int, Group]] = []
    for group in groups:
        alike: dict[str, tuple[Placement, set[Tensor]]] = {}
        for param in group["params"]:
            own = placements.get(param, Placement({}))
            alike.setdefault(repr(own), (own, set()))[1].add(param)
        for (keys, origin), members in alike.values():
            parts.append((origin, part := _with_only(group, members) | keys))
            if "lr" in group and "lr" in keys and lr:  # The matrices keep their multiple of the rate.
                part["lr"] = group["lr"] * (keys["lr"] / lr)
    if len({origin for origin, _ in parts}) < 2:
        return [part for _, part in parts]
    by_size = sorted(parts, key=lambda each: (each[0], sum(param.numel() for param in each[1]["params"])))
    leading = list(dict(by_size).values())
    return leading + [part for _, part in parts if not any(part is each for each in leading)]


def _with_only(group: Group, wanted: set[Tensor]) -> Group:
    members = {
        name: param for name, param in zip(group["param_names"], group["params"], strict=True) if param in wanted
    }
    return group | {"params": list(members.values()), "param_names": list(members)}


@contextlib.contextmanager
def thawed(model: nn.Module) -> Iterator[None]:
    """Let every float parameter train for the while."""
    with contextlib.ExitStack() as refreeze:
        for param in model.parameters():
            if param.is_floating_point() and not param.requires_grad:
                refreeze.callback(param.requires_grad_().requires_grad_, False)
        yield


def start_fused_head(choice: Choice, model: nn.Module) -> FusedHead | None:
    """None if it is not wanted, if the model is no causal language model, or if it has the fused head already."""
    if not choice.fused_head or not language_models_in(model) or fused_heads_in(model):
        return None
    return FusedHead(model, choice.options.get("backend", "auto"))


def log_what_was_built(choice: Choice, model: nn.Module, optimizer: RuleOptimizer, obstacle: str | None = None) -> None:
    """`obstacle` is what the caller knows to stand in the fused head's way."""
    if not _log.isEnabledFor(logging.INFO):
        return
    slots = [slot for slot in optimizer.slots() if slot.param.requires_grad]
    projected = [slot.param for slot in slots if geometry_of(slot)]
    total, covered = sum(map(Tensor.numel, (slot.param for slot in slots))), set[Tensor]()
    for handle in handles_in(model):
        covered |= handle.params
    dtypes = " and ".join(sorted({str(slot.param.dtype).removeprefix("torch.") for slot in slots}))
    line = f"{choice.method} trains {total:,} weights in {dtypes}"
    if projected:
        line += f", {sum(map(Tensor.numel, projected)) / total:.1%} of them projected at rank "
        line += "/".join(map(str, sorted({slot.group["rank"] for slot in slots if "rank" in slot.group})))
    if narrow := narrow_weights_of(model):
        line += f"; {describe(narrow)}"
    whole = [slot for slot in slots if slot.param not in covered]
    if optimizer.stepper is not None:
        line += "; step_in_backward is on, so each gradient is freed as it comes"
    elif whole:
        megabytes, largest = sum(slot.param.nbytes for slot in whole) / 1e6, max(whole, key=lambda s: s.param.numel())
        line += "; low_rank_backward is on" * bool(covered)
        line += f"; {len(whole)} tensors keep whole gradients, {megabytes:.3g} MB in all, the largest {largest.name}"
    for head in fused_heads_in(model):
        obstacle = obstacle or head.obstacle()
        line += f"; the model keeps its own head, since {obstacle}" if obstacle else "; the fused head is on"
    _log.info("%s", line)
