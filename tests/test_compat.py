"""The private names of other libraries: each still does what altopt needs, and only `_compat.py` spells one."""

import ast
import importlib
import inspect
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import altopt
from altopt import _compat
from tests.distributed.ranks import run_ranks

ROOT = Path(altopt.__file__).parent
NAMED_TUPLE = {"_replace", "_make", "_fields", "_asdict"}


def trees():
    return {path: ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py") if path.name != "_compat.py"}


def test_no_other_module_spells_a_private_name_that_is_not_ours():
    ours, used = {*NAMED_TUPLE, *_compat.TRAINER_MEMBERS, *(path.stem for path in ROOT.rglob("_*.py"))}, {}
    for path, tree in trees().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                ours.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
            elif isinstance(node, ast.Attribute):
                used[node.attr] = path
            elif isinstance(node, ast.ImportFrom):
                used |= dict.fromkeys([*node.module.split("."), *(alias.name for alias in node.names)], path)
    private = {name: path for name, path in used.items() if name.startswith("_") and not name.endswith("__")}
    assert len(private) > 50
    assert {name: path for name, path in private.items() if name not in ours} == {}


def test_every_name_is_tested_here():
    tested = {
        node.attr for node in ast.walk(ast.parse(Path(__file__).read_text("utf-8"))) if type(node) is ast.Attribute
    }
    body = ast.parse(inspect.getsource(_compat)).body
    assigned = (name for node in body if isinstance(node, ast.Assign) for name in ast.walk(node.targets[0]))
    defined = {getattr(node, "name", None) for node in body if isinstance(node, ast.FunctionDef)}
    defined |= {name.id for name in assigned if isinstance(name, ast.Name)}
    assert {name for name in defined - tested if not name.startswith("_")} == set()


def test_names_that_a_stand_in_reads():
    from accelerate.hooks import ModelHook, add_hook_to_module

    layer = nn.Linear(2, 2)
    layer.register_forward_pre_hook(print), layer.register_forward_hook(repr)
    assert [list(vars(layer)[key].values()) for key in _compat.FORWARD_HOOKS] == [[print], [repr]]
    assert _compat.REPLICATE in inspect.getsource(nn.parallel.replicate)
    own = layer.forward
    assert vars(add_hook_to_module(layer, ModelHook()))[_compat.FORWARD_INSIDE_HOOK] == own


def test_the_precision_of_products_is_inherited_from_the_backend():
    own = _compat.get_fp32_precision("mkldnn", "matmul")
    _compat.set_fp32_precision("mkldnn", "matmul", "none"), _compat.set_fp32_precision("mkldnn", "all", "bf16")
    found = torch.backends.mkldnn.matmul.fp32_precision, _compat.get_fp32_precision("generic", "all")
    _compat.set_fp32_precision("mkldnn", "matmul", own), _compat.set_fp32_precision("mkldnn", "all", "none")
    assert found == ("bf16", "none")


def test_a_tensors_hooks_and_the_types_that_are_clipped_together():
    hooks = _compat.tensor_hooks(weight := nn.Parameter(torch.ones(1)))
    weight.register_hook(torch.neg)
    weight.sum().backward()
    assert (list(hooks.values()), weight.grad) == ([torch.neg], -1)
    assert torch.Tensor in _compat.FOREACH_TYPES


def test_autocast_and_the_schedulers_inside_another():
    with torch.autocast("cpu"):
        assert _compat.any_autocast_is_on()
    assert not _compat.any_autocast_is_on()
    with TorchDispatchMode():
        assert _compat.count_dispatch_modes() == 1
    inner = torch.optim.lr_scheduler.ConstantLR(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    assert list(vars(torch.optim.lr_scheduler.ChainedScheduler([inner]))[_compat.INNER_SCHEDULERS]) == [inner]


def test_clipping_can_be_watched(monkeypatch):
    monkeypatch.setattr(nn.utils.clip_grad, "_clip_grads_with_norm_", nn.utils.clip_grad._clip_grads_with_norm_)
    seen, weight = [], nn.Parameter(torch.ones(1))
    _compat.call_before_clipping(lambda *arguments: seen.append(arguments))
    nn.utils.clip_grad_norm_(weight, 2.0)
    assert seen == [([weight], 2.0)]


def test_a_function_is_applied_without_its_wrapper():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, tensor: 2 * tensor)

    apply = _compat.quick_apply(Double)
    apply(weight := torch.ones((), requires_grad=True)).backward()
    assert weight.grad == 2
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.vmap(apply)(torch.ones(2))


def test_signal_handlers():
    before = signal.getsignal(signal.SIGUSR1)
    _compat.set_signal_handler(int(signal.SIGUSR1), print)
    try:
        assert signal.getsignal(signal.SIGUSR1) is _compat.get_signal_handler(int(signal.SIGUSR1)) is print
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_operations_on_lists():
    tensors = [torch.zeros(4), torch.zeros(1)]
    _compat.copy_each(tensors, [torch.ones(4), torch.ones(1)])
    _compat.multiply_each(tensors, torch.tensor(6.0))
    _compat.EACH["unscale_"](tensors, found := torch.zeros(()), torch.tensor(0.5))
    assert (_compat.norm_of_each(tensors, 2, dtype=torch.float32), found) == ((6, 3), 0)
    assert torch.amp.GradScaler("cpu").state_dict()[_compat.SCALER_GOOD_STEPS] == 0
    with pytest.raises(RuntimeError, match="the reason"):
        _compat.assert_without_waiting(torch.tensor(False), "the reason")


def test_fake_tensors_have_sizes_and_no_memory():
    with _compat.fake_tensors():
        assert nn.Linear(1 << 20, 1 << 20).to(torch.bfloat16).weight.untyped_storage().nbytes() == 2 << 40
    assert _compat.TorchDispatchMode is TorchDispatchMode


def test_what_fake_tensors_refuse():
    with _compat.fake_tensors():
        with pytest.raises(_compat.DataDependentError):
            bool(torch.ones(2).sum() > 0)
        operands = torch.ones(16, 16).bfloat16(), torch.ones(2, 16, 32).bfloat16()
        assert _compat.GROUPED_PRODUCT(*operands, torch.ones(2, dtype=torch.int32)).shape == (16, 32)


def test_hooks_the_processor_and_the_compilers_constants():
    leaf, asked = torch.ones(1, requires_grad=True), []
    assert not _compat.has_tensor_hooks(leaf)
    leaf.register_hook(print)
    assert _compat.has_tensor_hooks(leaf)
    assert not _compat.cpu_has_bf16_products() or torch.backends.cpu.get_cpu_capability() == "AVX512"
    two = _compat.asked_once_for_a_graph(lambda: asked.append(1) or 2)
    compiled = torch.compile(lambda x: x * two(), backend="eager", fullgraph=True)
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [2] * 3
    assert len(asked) == 1


def test_trees():
    leaves, structure = _compat.tree_flatten({"a": (1, "b")})
    assert _compat.tree_map_only(int, str, _compat.tree_unflatten(leaves, structure)) == {"a": ("1", "b")}


def test_tensors():
    class Quiet(torch.Tensor):
        __torch_function__ = _compat.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, *_):
            return torch.ones(3)

    tensor = torch.ones(3)
    assert type(_compat.make_wrapper_subclass(Quiet, (3,)) + 1) is torch.Tensor
    before = _compat.version_of(tensor)
    tensor[1:].add_(1)
    assert _compat.version_of(tensor) == before + 1


def test_the_layout_guard_sees_all_that_a_kernel_depends_on():
    tensor = torch.ones(4, 4)
    guard = _compat.layout_guard([tensor])
    assert guard(tensor.clone())
    for other in (tensor.T, tensor[:3], tensor.half(), tensor.to("meta"), tensor.to_sparse(), torch._neg_view(tensor)):
        assert not guard(other)
    assert not guard(None)


def test_the_operations_of_a_backward_pass():
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    x = torch.randn(2, 2, 4, 8, requires_grad=True)
    with Watching():
        attended = nn.functional.scaled_dot_product_attention(x, x, x)
        (attended.softmax(-1) @ x.mT).double().sum().backward()
    assert {_compat.SOFTMAX_BACKWARD, _compat.TO_COPY, _compat.UNSAFE_VIEW, _compat.ATTENTION_BACKWARDS[0]} <= seen
    for operation in _compat.ATTENTION_BACKWARDS:
        assert [each.name for each in _compat.schema_of(operation).arguments[1:4]] == ["query", "key", "value"]
    assert "rstd" in [each.name for each in _compat.schema_of(_compat.RMS_NORM_BACKWARD).arguments]


def test_autograd():
    start, x, seen = _compat.next_sequence_number(), torch.ones(2, requires_grad=True), []
    y = x.sin()

    def hook(_):
        seen.extend((_compat.backward_is_running(), _compat.running_node() is y.grad_fn))
        _compat.queue_for_end_of_backward(lambda: seen.append(x.grad is not None))

    y.register_hook(hook)
    x.register_post_accumulate_grad_hook(after := lambda _: None)
    y.sum().backward()
    assert seen == [True, True, True]
    assert not _compat.backward_is_running()
    assert start <= _compat.sequence_number(y.grad_fn) < _compat.next_sequence_number()
    assert _compat.gradient_hooks(x) == [after]
    assert not _compat.saved_tensors_have_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert _compat.saved_tensors_have_hooks()


def test_compiling():
    untraced = _compat.never_traced(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: untraced(x) * 2, backend="eager")(torch.zeros(())) == 0
    assert _compat.DYNAMO in sys.modules


def test_modules():
    layer, norm = nn.Linear(2, 1, bias=False), nn.SyncBatchNorm(2)
    with _compat.with_parameters(layer, {"weight": torch.ones(1, 2)}, True):
        assert layer(torch.ones(2)) == 2
    assert getattr(torch.compile(layer), _compat.COMPILED_MODULE) is layer
    assert getattr(checkpoint_wrapper(layer), _compat.CHECKPOINTED_MODULE) is layer
    assert isinstance(norm, _compat.BatchNorm)
    assert isinstance(nn.ConvTranspose1d(1, 1, 1), _compat.Convolution)
    _compat.own_buffers(norm)["running_mean"] = None
    assert norm.running_mean is None


@pytest.mark.filterwarnings("error")
def test_optimizers():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.5)
    optimizer.register_load_state_dict_pre_hook(print), optimizer.register_load_state_dict_post_hook(repr)
    assert _compat.load_hooks(optimizer) == ([print], [repr])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    _compat.mark_as_stepped(optimizer)
    scheduler.step()
    assert scheduler.state_dict()[_compat.SCHEDULER_LAST_RATES] == [0.5]


def test_a_checkpoints_dummy_step_is_told_from_a_real_one():
    model, answers = nn.Linear(1, 1), []
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: answers.append(_compat.is_allocating_state()))
    get_optimizer_state_dict(model, optimizer)
    optimizer.step()
    assert answers == [True, False]


def test_loading_a_full_state_is_told_from_saving_one():
    model, answers, full = nn.Linear(1, 1), [], StateDictOptions(full_state_dict=True)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_state_dict_pre_hook(lambda _: answers.append(_compat.is_loading_full_state()))
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer, options=full), options=full)
    assert answers == [False, True]


def test_saving_a_flattened_state_is_told_from_saving_another():
    model, answers = nn.Linear(1, 1), []
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_state_dict_pre_hook(lambda _: answers.append(_compat.is_saving_flattened_state()))
    for flattened in (False, True):
        get_optimizer_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flattened))
    assert answers == [False, True]


def local_part_is_the_shard():
    weight = (layer := fully_shard(nn.Sequential(nn.Linear(4, 4)))[0]).weight
    assert _compat.is_managed_by_fsdp(layer)
    assert not _compat.is_managed_by_fsdp(nn.Linear(4, 4))
    return _compat.local_part(weight).data_ptr() == weight.to_local().data_ptr() != 0


def test_shards():
    assert run_ranks(2, local_part_is_the_shard) == [True, True]
    sources = Path(torch.distributed.fsdp.__file__).parent.glob("_*.py")
    text = "".join(path.read_text("utf-8") for path in sources)
    assert all(mark in text for mark in _compat.FLATTENED_MARKS[:2])  # FSDP1 needs a GPU to run.


def test_what_a_backward_pass_does_with_a_gradient():
    x, y, fates = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    (product := x * y).register_hook(lambda _: fates.append(_compat.fate_of_gradient(_compat.accumulator_of(x))))
    product.backward(retain_graph=True)
    for wanted in (x, y):
        torch.autograd.grad(product, wanted, retain_graph=True)
    assert fates == ["accumulated", "returned", "unwanted"]
    assert _compat.EACH["norm"]([x.detach()]) == [1]
    assert list(_compat.tensors_in({"a": (x, 2)})) == [x]


def ddp_forgets_a_parameter():
    ddp, seen = nn.parallel.DistributedDataParallel(nn.Sequential(layer := nn.Linear(1, 1))), []
    layer.register_forward_hook(lambda *_: seen.append((_compat.running_ddp() is ddp, _compat.is_joining(ddp))))
    ddp.parameters_to_ignore.add("0.weight")
    assert _compat.communication_hook(ddp) is None
    ddp.register_comm_hook(None, allreduce_hook)
    assert _compat.communication_hook(ddp) == (allreduce_hook, None)
    _compat.rebuild_reducer(ddp, (lambda state, bucket: seen.append(state) or allreduce_hook(None, bucket), "sent"))
    (ddp(torch.ones(1)) * torch.distributed.get_rank()).backward()
    whole = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,))).weight
    placed = _compat.placed_like(whole, part := torch.ones(1, 2))
    assert (_compat.local_part(placed) is part, placed.shape, placed.placements) == (True, (2, 2), whole.placements)
    return seen, layer.weight.grad.item(), layer.bias.grad.item()


def test_ddp():
    assert run_ranks(2, ddp_forgets_a_parameter) == [([(True, False), "sent"], rank, 0.5) for rank in (0, 1)]


def test_transformers():
    transformers = pytest.importorskip("transformers")
    assert _compat.FLATTENED_MARKS[-1] in inspect.getsource(transformers.trainer_pt_utils)  # It counts ZeRO's weights.
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4))
    model.gradient_checkpointing_enable()
    assert callable(vars(model.h[0])[_compat.CHECKPOINT_FUNCTION])
    for name, arguments in _compat.TRAINER_MEMBERS.items():
        if arguments is None:
            assert f"self.{name} = " in inspect.getsource(transformers.Trainer)
        else:
            assert (
                tuple(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:][: len(arguments)]
                == arguments
            )


def test_how_the_trainer_loads():
    trainer = pytest.importorskip("transformers").Trainer
    loads = [getattr(trainer, name) for name in (_compat.LOAD_CHECKPOINT, _compat.LOAD_BEST_MODEL, "train")]
    arguments = [list(inspect.signature(each).parameters)[1:] for each in loads]
    assert (*arguments[:2], arguments[2][0]) == (["resume_from_checkpoint", "model"], [], "resume_from_checkpoint")
    assert _compat.trainer_and_its_checkpoint() is None  # tests/hf/test_resume.py has it find one.
    assert _compat.LLAMA_FACTORY_PARSE.isidentifier()  # Only tests/stacks has LLaMA-Factory.


def test_the_names_that_a_model_is_saved_under(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=8, num_key_value_heads=1, **sizes))
    model.save_pretrained(tmp_path)
    router = "model.layers.0.mlp.gate.weight"
    renamed = _compat.names_when_saved(model, list(model.state_dict()))[router]
    assert renamed != router
    assert torch.equal(load_file(tmp_path / "model.safetensors")[renamed], model.get_parameter(router))
    parts = _compat.weights_as_loaded(model, load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close({k: v for part in parts for k, v in part.items()}, model.state_dict(), rtol=0, atol=0)


def test_accelerate_keeps_the_forward_that_it_wraps():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, mixed_precision="bf16")
    forward = (layer := nn.Linear(1, 1)).forward
    assert vars(accelerator.prepare(layer))[_compat.FORWARD_BEFORE_ACCELERATE] == forward != layer.forward


def test_bitsandbytes():
    optimizer = pytest.importorskip("bitsandbytes").optim.AdamW8bit([weight := nn.Parameter(torch.ones(4096))])
    weight.grad = torch.ones(4096)
    optimizer.step()
    assert "qmap1" in optimizer.state_dict()["state"][0][_compat.BITSANDBYTES_STATE]


def test_what_the_stack_and_a_generator_tell():
    model = nn.Linear(1, 1)
    assert _compat.owner_of(model.parameters()) is _compat.owner_of(model.named_parameters()) is model
    assert _compat.owner_of(param for param in model.parameters()) is _compat.owner_of([]) is None
    callers = []
    model.register_forward_hook(lambda *_: callers.extend(_compat.calling_objects()))
    model(torch.ones(1))
    assert callers[0] is model


def test_what_the_fused_head_asks_of_torch():
    def note(grad):
        seen.append(_compat.graph_is_retained())

    def between_graphs(x):
        torch._dynamo.graph_break()
        return torch._dynamo.disable(lambda: _compat.is_under_compile(), recursive=False)()

    seen, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(note)
    leaf.sum().backward(), leaf.sum().backward(retain_graph=True)
    assert seen == [False, True]
    assert not _compat.transforms_are_on()
    assert torch.vmap(lambda x: x + _compat.transforms_are_on())(torch.zeros(1)) == 1
    assert not _compat.is_under_compile()
    assert torch.compile(between_graphs, backend="eager")(leaf)


def test_transformers_experts():
    from transformers import Qwen3MoeConfig, Qwen3MoeModel
    from transformers.integrations import moe  # noqa: F401

    assert _compat.is_grouped_product(torch.ops.transformers.grouped_mm_fallback)
    assert not _compat.is_grouped_product(torch.mm)
    with torch.device("meta"):
        config = Qwen3MoeModel(Qwen3MoeConfig(num_hidden_layers=0, experts_implementation="eager")).config
    assert getattr(config, _compat.EXPERTS_IMPLEMENTATION) == "eager"


def test_trl():
    pytest.importorskip("trl", "1.20", "an older TRL keeps its own head")
    utils = importlib.import_module(_compat.TRL_MODULE)
    function, source = getattr(utils, _compat.TRL_FUNCTION), inspect.getsource(utils.add_fused_lm_head)
    assert _compat.is_trls_function(function)
    assert not _compat.is_trls_function(torch.autograd.Function)
    assert set(list(inspect.signature(function.forward).parameters)[1:]) <= set(_compat.TRL_ARGUMENTS)
    assert f"log_probs, {', '.join(_compat.TRL_OUTPUTS)}, score_log_probs = " in source
    assert f"{_compat.TRL_FUNCTION}.apply(" in source
    assert f"{_compat.TRL_KEYWORD}=False" in source


def test_what_narrow_weights_ask_of_torch():
    target, source, layer = torch.zeros(2), torch.ones(2), nn.Linear(2, 2)
    assert _compat.aliased_by(torch.ops.aten.add.out, (source, source), {"out": target}, written=True)[0] is target
    assert _compat.aliased_by(torch.ops.aten.t.default, (source,), {}, written=False)[0] is source
    assert not _compat.aliased_by(torch.ops.aten.t.default, (source,), {}, written=True)
    assert _compat.PARAMETER_MARK in vars(altopt.quantize(nn.Embedding(2, 2)).weight)
    layer.register_state_dict_post_hook(hook := lambda *_: None)
    assert list(_compat.state_dict_hooks(layer).values()) == [hook]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert getattr(layer, _compat.IGNORED_BY_DDP) == ["bias"]
    assert _compat.names_for_ddp(layer, {layer.bias}) == {"bias", ".bias"}
    assert not _compat.is_sharding()  # tests/narrow/test_ranks.py has the other case.
