"""Every private name of another library that altopt uses. tests/test_compat.py notices when one changes."""

import _signal  # type: ignore[import-not-found]
import copy
import functools
import inspect
import logging
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.autograd.graph import Node
from torch.nn.parallel import distributed
from torch.nn.utils import clip_grad
from torch.nn.utils.stateless import _reparametrize_module
from torch.optim import Optimizer
from torch.utils import _foreach_utils, _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

get_signal_handler, set_signal_handler = _signal.getsignal, _signal.signal
"""The `signal` module's own spend most of their time on enums, and these are called in every step."""

# Tensors.

copy_each, multiply_each, norm_of_each = torch._foreach_copy_, torch._foreach_mul_, torch._foreach_norm
FOREACH_TYPES = _foreach_utils._foreach_supported_types
"""The types of tensor that torch's clipping takes many at a time."""
assert_without_waiting = torch._assert_async
get_fp32_precision, set_fp32_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
"""They take a backend and an operation. No public name sets the value for all of oneDNN's operations."""
no_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass
tree_flatten, tree_unflatten, tree_map_only = _pytree.tree_flatten, _pytree.tree_unflatten, _pytree.tree_map_only
GROUPED_PRODUCT = torch.ops.aten._grouped_mm.default
DataDependentError = fake_tensor.DataDependentOutputException
TorchDispatchMode = _python_dispatch.TorchDispatchMode
schema_of = operator.attrgetter("_schema")
PARAMETER_MARK = "_is_param"
"""The attribute that makes a tensor subclass count as an `nn.Parameter`."""
FLATTENED_MARKS = ("_fsdp_flattened", "_is_flat_param", "ds_id", "ds_numel")
"""FSDP1 and ZeRO-3 leave one of these on a parameter that they take over."""


def is_grouped_product(function: Any) -> bool:
    """Whether it is torch's, or the one that transformers calls in its place on an older GPU."""
    return function is torch._grouped_mm or getattr(function, "__name__", "") == "grouped_mm_fallback"


def version_of(tensor: Tensor) -> int:
    """A tensor that was made in inference mode keeps no count."""
    return -1 if tensor.is_inference() else tensor._version


def aliased_by(func: Any, args: Any, kwargs: dict[str, Any], *, written: bool) -> list[Any]:
    """The arguments that an operator writes to, or else those that it returns views of."""
    given = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(schema_of(func).arguments)
        if argument.alias_info and argument.alias_info.is_write == written
    ]
    return tree_flatten(given)[0]


def local_part(dtensor: Any) -> Tensor:
    """`to_local()`, without an autograd node."""
    return dtensor._local_tensor


def placed_like(dtensor: Any, part: Tensor) -> Tensor:
    """A DTensor whose local part is this very tensor. `from_local` would take a view of it."""
    return type(dtensor)(part, dtensor._spec, requires_grad=False)


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test of whether as many other tensors have the same type, device, dtype, shape, strides and flags."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def cpu_has_bf16_products() -> bool:
    """oneDNN also claims them for plain AVX-512, on which it only emulates them."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def fake_tensors() -> Any:
    """A context in which new tensors have no values. It keeps no weak references, with which `Module.to` fails."""
    fake_tensor.log.setLevel(logging.CRITICAL)  # It would print the traceback of each error that it raises.
    mode: Any = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    mode.fake_tensor_converter.set_tensor_memo = lambda *_: None
    return mode


_aten = torch.ops.aten
EACH = {name: getattr(_aten, f"_foreach_{name}") for name in ("zero_", "mul_", "div_", "norm")}
EACH["unscale_"] = _aten._amp_foreach_non_finite_check_and_unscale_
SOFTMAX_BACKWARD, TO_COPY = _aten._softmax_backward_data.default, _aten._to_copy.default
UNSAFE_VIEW, RMS_NORM_BACKWARD = _aten._unsafe_view.default, _aten._fused_rms_norm_backward.default
ATTENTION_BACKWARDS = (
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    _aten._scaled_dot_product_flash_attention_backward.default,
    _aten._scaled_dot_product_efficient_attention_backward.default,
    _aten._scaled_dot_product_cudnn_attention_backward.default,
)

# Autograd.

never_traced = torch._disable_dynamo
"""It keeps `torch.compile` out of a function. A traced graph may free a tensor whose address a kernel holds."""


def asked_once_for_a_graph(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its slow import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_under_compile() -> bool:
    """Whether `torch.compile` is tracing, or is running some Python between two of its graphs."""
    return torch.compiler.is_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


transforms_are_on = torch._C._are_functorch_transforms_active
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
any_autocast_is_on = torch._C._is_any_autocast_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
sequence_number, next_sequence_number = operator.methodcaller("_sequence_nr"), torch.autograd._get_sequence_nr
"""The second gives the least number that a node can have, if this thread makes it from now on."""


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves only `torch.func`'s transforms."""
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return lambda *args: function.apply(*args) if transforms_are_on() else apply(*args)


def backward_is_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def queue_for_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulator_of(leaf: Tensor) -> Node:
    return torch.autograd.graph.get_gradient_edge(leaf).node


def fate_of_gradient(accumulator: Node) -> Literal["accumulated", "returned", "unwanted"]:
    """What the running backward pass does with a leaf's gradient. `torch.autograd.grad` returns it."""
    try:
        return "accumulated" if torch._C._will_engine_execute_node(accumulator) else "unwanted"
    except RuntimeError as error:
        if "autograd.grad()" not in str(error):
            raise
        return "returned"


def saved_tensors_have_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def tensor_hooks(tensor: Any) -> dict[int, Callable[..., Any]]:
    """The dict in which `register_hook` puts a tensor's hooks, from now on."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
    return tensor._backward_hooks


def gradient_hooks(param: Tensor) -> list[Callable[..., Any]]:
    """The hooks from `register_post_accumulate_grad_hook`."""
    return list((param._post_accumulate_grad_hooks or {}).values())


# Modules and optimizers.

with_parameters = _reparametrize_module
own_buffers, state_dict_hooks = operator.attrgetter("_buffers"), operator.attrgetter("_state_dict_hooks")
Convolution = nn.modules.conv._ConvNd
BatchNorm = nn.modules.batchnorm._BatchNorm
"""These are the base classes of all convolutions and batch norms, the lazy and synchronised ones too."""
COMPILED_MODULE, CHECKPOINTED_MODULE = "_orig_mod", "_checkpoint_wrapped_module"
"""Where the wrappers of `torch.compile` and of activation checkpointing keep their module."""
FORWARD_BEFORE_ACCELERATE = "_original_forward"
"""Where `Accelerator.prepare` keeps a model's `forward` when it wraps that in autocast."""
FORWARD_INSIDE_HOOK = "_old_forward"
"""Where Accelerate keeps a module's `forward` when it hooks that, as `device_map` does."""
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
REPLICATE = "_replicate_for_data_parallel"
"""The method that `nn.DataParallel` calls on each module, if it has several devices."""
DYNAMO = "torch._dynamo"
SCALER_GOOD_STEPS = "_growth_tracker"
"""The key of a `GradScaler`'s state dict that counts the steps since its scale changed."""


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def load_hooks(optimizer: Optimizer) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks to call before `load_state_dict`, and after it."""
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


@functools.cache
def call_before_clipping(check: Callable[[list[Tensor], float], None]) -> None:
    """From now on, `clip_grad_norm_` first gives `check` its parameters and its bound, however it was imported."""
    clip = clip_grad._clip_grads_with_norm_

    @functools.wraps(clip)
    def checked(parameters: Any, max_norm: float, *arguments: Any, **keywords: Any) -> None:
        if not torch.compiler.is_compiling():
            check(parameters := [parameters] if isinstance(parameters, Tensor) else list(parameters), max_norm)
        clip(parameters, max_norm, *arguments, **keywords)

    clip_grad._clip_grads_with_norm_ = checked


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Without this mark, a scheduler warns that it was stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# torch.distributed.checkpoint tells an optimizer none of these three, and its calls look like anybody's.


def is_allocating_state() -> bool:
    """Whether it is taking its dummy step, which has zero gradients and a rate of 0, as a real first step may."""
    return _caller("_init_optim_state") is not None


def is_loading_full_state() -> bool:
    """Whether `set_optimizer_state_dict` is asking for a state dict, only to find the device of its tensors."""
    return _caller("_load_optim_state_dict") is not None


def is_saving_flattened_state() -> bool:
    """Whether `get_optimizer_state_dict` is asking for a state dict, with `flatten_optimizer_state_dict`."""
    frame = _caller("_get_optim_state_dict")
    return frame is not None and frame.f_locals["info"].flatten_optimizer_state_dict


def is_sharding() -> bool:
    """Whether `fully_shard` or `distribute_tensor` is cutting a tensor. Both take any subclass for a plain one."""
    return any(frame.f_code.co_name in ("fully_shard", "distribute_tensor") for frame in _frames())


def owner_of(parameters: Any) -> nn.Module | None:
    """The module whose `parameters()` or `named_parameters()` this is, if nothing has been drawn from it."""
    is_new = inspect.isgenerator(parameters) and inspect.getgeneratorstate(parameters) == inspect.GEN_CREATED
    owner = inspect.getgeneratorlocals(parameters).get("self") if is_new else None
    return owner if isinstance(owner, nn.Module) else None


def calling_objects() -> list[Any]:
    """The `self` of each method that is running in this thread, from the innermost."""
    return [frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",)]


def _caller(name: str) -> FrameType | None:
    return next((frame for frame in _frames() if frame.f_code.co_name == name), None)


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(1)
    while frame.f_back:
        yield (frame := frame.f_back)


# DistributedDataParallel.

running_ddp = distributed.DistributedDataParallel._get_active_ddp_module
"""The wrapper whose `forward` is running, or None."""
tensors_in = distributed._find_tensors
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"
"""The attribute of a model that lists the names which a new wrapper neither broadcasts nor averages."""


def names_for_ddp(model: nn.Module, params: set[Tensor]) -> set[str]:
    """DDP spells the name of a parameter of the top module with a leading dot in one place, and without in another."""
    return {
        spelling
        for path, module in model.named_modules(remove_duplicate=False)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
        for spelling in (f"{path}.{name}", f"{path}.{name}".lstrip("."))
        if param in params
    }


def is_joining(ddp: Any) -> bool:
    return ddp._join_config.enable


def communication_hook(ddp: Any) -> tuple[Callable[..., Any], Any] | None:
    """The hook that the user has registered, with its state."""
    return next(iter(ddp._comm_hooks), None)


def rebuild_reducer(ddp: Any, hook: tuple[Callable[..., Any], Any] | None) -> None:
    """Make new buckets, after `parameters_to_ignore` has changed, and give them this communication hook."""
    ddp._remove_autograd_hooks()
    ddp._module_parameters = list(ddp.module.parameters())  # It would keep those alive that have been replaced.
    params, are_sparse = ddp._build_params_for_reducer()
    if params:  # It cannot make a reducer for none, and the old one does nothing without its hooks.
        ddp._ddp_init_helper(params, are_sparse, ddp._build_debug_param_to_name_mapping(params), ddp.static_graph)
        if hook:
            torch.distributed._register_comm_hook(ddp.reducer, hook[1], hook[0])
        if ddp.static_graph:
            ddp.static_graph = False
            ddp._set_static_graph()


# transformers and bitsandbytes.


def names_when_saved(model: Any, names: Sequence[str]) -> dict[str, str]:
    """`save_pretrained` gives some models' weights the names of older releases. One that it splits is left out."""
    from transformers.core_model_loading import revert_weight_conversion

    live = model.state_dict(keep_vars=True)
    stand_ins = {name: torch.empty(live[name].shape if name in live else (), device="meta") for name in names}
    name_of = {id(stand_in): name for name, stand_in in stand_ins.items()}
    saved = revert_weight_conversion(model, stand_ins)
    return {name_of[id(stand_in)]: name for name, stand_in in saved.items() if id(stand_in) in name_of}


def weights_as_loaded(model: Any, saved: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """What `from_pretrained` makes of a file's weights, a few at a time. One that it only renames stays that tensor."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    steps = getattr(model, "_weight_conversions", None) or conversion_mapping.get_model_conversion_mapping(model)
    kinds = loading.WeightRenaming, loading.WeightConverter
    renamings, converters = ([step for step in steps if isinstance(step, kind)] for kind in kinds)
    live, renamed, merging = model.state_dict(keep_vars=True), {}, dict[str, Any]()
    for key in sorted(saved, key=loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, live)
        if name in live and pattern:
            if name not in merging:
                merging[name] = copy.deepcopy([each for each in converters if pattern in each.source_patterns][-1])
            merging[name].add_tensor(name, key, pattern, saved[key])
        else:
            renamed[name if name in live else key] = saved[key]
    yield renamed
    for name in list(merging):
        made = merging.pop(name).convert(name, model=model, config=model.config)
        yield {key: each[0] if isinstance(each, list) else each for key, each in made.items()}


def trainer_and_its_checkpoint() -> tuple[Any, str | None] | None:
    """The Trainer that is training in this thread, with the folder that it resumes from."""
    frames = (each for each in _frames() if each.f_globals.get("__name__") == "transformers.trainer")
    names = next((each.f_locals for each in frames if each.f_code.co_name == "train"), None)
    return None if names is None else (names["self"], names["resume_from_checkpoint"])


LOAD_CHECKPOINT, LOAD_BEST_MODEL = "_load_from_checkpoint", "_load_best_model"
"""The Trainer's methods that read a checkpoint's weights."""
LLAMA_FACTORY_PARSE = "_parse_train_args"
"""The function of `llamafactory.hparams.parser` that returns a run's five sets of arguments, not yet checked."""
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
"""The attribute of a transformers block that checkpoints its forward pass."""
EXPERTS_IMPLEMENTATION = "_experts_implementation"
"""The attribute of a config that names an entry in transformers' registry of experts."""
SCHEDULER_LAST_RATES, INNER_SCHEDULERS = "_last_lr", "_schedulers"
BITSANDBYTES_STATE = "__bnb_optimizer_quant_state__"
TRAINER_MEMBERS = {
    "_inner_training_loop": ("batch_size",),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_remove_unused_columns": ("dataset", "description"),
    "_get_collator_with_removed_columns": ("data_collator", "description"),
    "_get_train_sampler": ("train_dataset",),
    "_get_num_items_in_batch": ("batch_samples", "device"),
    "_prepare_inputs": ("inputs",),
    "_train_batch_size": None,
}
"""What `VcasTrainer` overrides or uses, which only a subclass can do, with each method's first arguments."""

# TRL.

TRL_MODULE, TRL_FUNCTION, TRL_KEYWORD = "trl.trainer.utils", "_ChunkedLogProbFunction", "fused_lm_head"
"""A model that TRL has patched, when it is called with that keyword, gives its head's work to that function."""
TRL_ARGUMENTS = (
    *("hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping", "logit_scale"),
    *("outputs", "support_ids", "score_ids", "vocab_size"),
)
"""Version 1.20 lacks the last."""
TRL_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
"""The function returns the log-probabilities, then these, and last the scores of `score_ids`."""


@functools.cache
def is_trls_function(function: Any) -> bool:
    """Whether it has these arguments and outputs."""
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        return False
    arguments, gradients = (inspect.signature(each).parameters for each in (function.forward, function.backward))
    is_alike = tuple(arguments)[1:] in (TRL_ARGUMENTS, TRL_ARGUMENTS[:-1]) and len(gradients) == len(TRL_OUTPUTS) + 3
    return is_alike and arguments["outputs"].default == TRL_OUTPUTS
