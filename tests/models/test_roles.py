"""The role of each matrix. The oracle reads no names: it sets a config's counts, and finds them in the shapes."""

import gc
import re

import bitsandbytes as bnb
import huggingface_hub.constants
import peft
import pytest
import torch
import transformers as hf
from torch import nn

import altopt
from altopt.models.kinds import output_embeddings
from altopt.models.roles import Role, matrices_of
from tests.models.architectures import EXPERTS, LABELS, architectures, configs_in

# What shapes cannot tell, read from the models' code: the type, a pattern for the weight's name, and its role.
EXCEPTIONS = [
    (".*", r"experts\.\w+_bias|post_expert_norm", Role.OTHER),
    (".*", r"e_score_correction_bias|modality_router", Role.ROUTER),
    ("ibert", r"_embeddings", Role.TABLE),
    ("inkling.*", r"shared_experts", Role.EXPERTS),
    ("inkling.*|zaya", r"mlp\.gate\.", Role.ROUTER),
    ("lw_detr", r"cross_attn", Role.BODY),
    ("pp_ocr.*_rec|vjepa2", r"^(head|pooler)\..*\.(self_attn|mlp)\.", Role.HEAD),
]


def roles_by_shape(model):
    """The roles that each matrix's shape and place allow. A hidden layer outside the blocks may have any."""
    vocabularies = {getattr(config, "vocab_size", None) for config in configs_in(model.config)}
    stacks = tuple(f"{name}." for name, each in model.named_modules() if is_repeated(each))
    for path, module in model.named_modules():
        for name, param in module.named_parameters(path, recurse=False):
            shape, is_linear = param.shape, isinstance(module, nn.Linear | hf.Conv1D | nn.MultiheadAttention)
            if param.ndim < 2:
                continue
            if isinstance(module, nn.Embedding):
                yield name, {Role.TABLE}
            elif isinstance(module, nn.modules.conv._ConvNd | nn.LSTM | nn.utils.parametrize.ParametrizationList):
                yield name, {Role.OTHER}
            elif shape[0] == EXPERTS:
                yield name, {Role.EXPERTS if param.ndim == 3 else Role.ROUTER}
            elif shape[0] % EXPERTS == 0 and not is_linear and name.startswith(stacks):
                yield name, {Role.EXPERTS}
            elif is_linear and shape[0] in (LABELS, LABELS + 1):
                yield name, {Role.HEAD}
            elif is_linear and shape[0] in vocabularies and shape[0] > 10_000:
                yield name, {Role.TOKEN_HEAD}
            elif name.startswith(stacks) and is_linear:
                yield name, {Role.BODY} if shape[0] > 1 else {Role.ROUTER, Role.HEAD}
            elif name.startswith(stacks) and shape[0] >= 512 and shape[1:].numel() >= 512:
                yield name, {Role.BODY}
            elif not is_linear:
                yield name, {Role.OTHER}


def is_repeated(module):
    """Whether it is a list of blocks: modules that have a norm and more than one matrix."""
    blocks = list(module.children()) if isinstance(module, nn.ModuleList) else []
    return any(
        any("Norm" in type(each).__name__ for each in block.modules())
        and sum(param.ndim > 1 for param in block.parameters()) > 1
        for block in blocks
    )


@pytest.fixture
def _rare_collections():
    """Each full collection would walk all the classes of transformers, which doubles the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    yield
    gc.set_threshold(*thresholds)


@pytest.mark.usefixtures("_rare_collections")
@pytest.mark.filterwarnings("ignore")
def test_every_architecture_in_transformers(monkeypatch):
    monkeypatch.setattr(
        huggingface_hub.constants, "HF_HUB_OFFLINE", True
    )  # Some default configs name a backbone there.
    wrong, seen = {}, {role: set() for role in Role}
    for kind, model in architectures():
        found = {each.name: each.role for each in matrices_of(model)}
        for name, allowed in roles_by_shape(model):
            noted = [
                role for kinds, pattern, role in EXCEPTIONS if re.fullmatch(kinds, kind) and re.search(pattern, name)
            ]
            if found[name] not in (noted or allowed):
                wrong.setdefault((kind, re.sub(r"\d+", "N", ".".join(name.split(".")[-4:]))), found[name].name)
            seen[found[name]].add(kind)
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert len(seen[Role.BODY]) > 300
    assert {"dbrx", "jetmoe", "mixtral", "switch_transformers", "deepseek_v3"} <= seen[Role.ROUTER]


SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 40}


def llama(cls=hf.LlamaForCausalLM):
    return cls(hf.LlamaConfig(**SIZES))


def xlnet():
    return hf.XLNetLMHeadModel(hf.XLNetConfig(vocab_size=40, d_model=16, n_layer=1, n_head=2, d_inner=32))


def dbrx():
    parts = {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 24, "moe_top_k": 2}}
    return hf.DbrxForCausalLM(hf.DbrxConfig(vocab_size=40, d_model=16, n_layers=1, n_heads=2, **parts))


def projected(model, **options):
    groups = altopt.galore_param_groups(model, rank=2, **options)
    return [name for group in groups if "rank" in group for name in group["param_names"]]


def adapted(model, target_modules="all-linear"):
    return [f"{name}.weight" for name in altopt.lora.expert_usage(altopt.add_moe_lora(model, target_modules))]


METHODS = [altopt.galore_param_groups, altopt.muon_param_groups]


@pytest.mark.parametrize(
    ("build", "name", "basis"),
    [(xlnet, "transformer.layer.0.rel_attn.q", (16, 2)), (dbrx, "transformer.blocks.0.ffn.experts.mlp.w1", (16, 2))],
)
@pytest.mark.parametrize("early", [False, True])
def test_weights_of_no_linear_layer_are_projected_as_one_matrix(build, name, basis, early):
    model = build()
    weight, ids = model.get_parameter(name), torch.arange(12).view(2, 6)
    optimizer = altopt.GaLoreAdamW(altopt.galore_param_groups(model, rank=2))
    if early:
        altopt.low_rank_backward(model, optimizer)
    for _ in range(2):
        before = weight.detach().clone()
        (1e6 * model(ids, labels=ids).loss).backward()  # The factor lifts the gradients above epsilon.
        optimizer.step(), optimizer.zero_grad()
        assert torch.linalg.matrix_rank((weight.detach() - before).flatten(1), rtol=1e-3) == 2
    assert optimizer.state[weight]["right_basis"].shape == basis


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.w_g, self.experts = nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.after = nn.Linear(8, 8)


@pytest.mark.parametrize("taken", [projected, adapted])
def test_a_router_of_any_name_is_taken_only_if_it_is_named_itself(taken):
    def model():
        return nn.ModuleDict({"mlp": Mixture()})

    others = [f"mlp.{name}.weight" for name in ("experts.0", "experts.1", "experts.2", "after")]
    assert taken(model()) == others
    assert taken(model(), target_modules=["mlp"]) == others
    assert taken(model(), target_modules=["w_g"]) == ["mlp.w_g.weight"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES)),
        lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
        lambda: hf.T5ForSequenceClassification(hf.T5Config(vocab_size=40, d_model=16, d_ff=8, num_layers=1)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
    ],
)
def test_all_linear_means_the_same_for_experts(build):
    assert adapted(build()) == projected(build())


def test_a_count_that_is_also_a_width_makes_no_head():
    model = hf.T5ForSequenceClassification(hf.T5Config(vocab_size=16, d_model=16, d_ff=8, num_layers=1, num_labels=16))
    assert "classification_head.dense.weight" in projected(model)


@pytest.mark.parametrize("config", [peft.LoraConfig, peft.AdaLoraConfig, peft.LoHaConfig, peft.VeraConfig])
@pytest.mark.parametrize("targets", [None, ["q_proj", "k_proj", "v_proj", "o_proj", "mlp"]])
def test_a_leftover_adapter_is_not_projected(config, targets):
    options = {"total_step": 9} if config is peft.AdaLoraConfig else {}
    model = peft.get_peft_model(llama(), config(target_modules=["q_proj"], **options)).requires_grad_()
    plain = [
        name.removeprefix("base_model.model.").replace(".base_layer", "")
        for name in projected(model, target_modules=targets)
    ]
    assert plain == projected(llama())


def test_a_factor_that_is_named_itself_is_projected():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    assert [name.split("self_attn.")[1] for name in projected(model, target_modules=["lora_A"])] == [
        "q_proj.lora_A.default.weight"
    ]


def test_our_own_experts_are_adapters():
    assert projected(altopt.add_moe_lora(llama(), ["q_proj"]).requires_grad_()) == projected(llama())


@pytest.mark.parametrize("also", [[], ["mlp"]])
def test_a_head_that_peft_saves_is_a_head(also):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head", *also])
    _, *body, tables = altopt.galore_param_groups(peft.get_peft_model(llama(), config), rank=2, embeddings="fp32")
    assert [name.split(".")[-4] for name in tables["param_names"]] == ["embed_tokens", "lm_head"]
    assert [len(group["params"]) for group in body] == [3] * len(also)


def test_the_head_is_found_inside_wrappers_and_by_its_name():
    model = nn.ModuleDict({"hidden": nn.Linear(4, 4), "fc": nn.Linear(4, 4), "lm_head": nn.Linear(4, 4)})
    assert output_embeddings(torch.compile(model)) is model["lm_head"]
    assert projected(torch.compile(model)) == ["_orig_mod.hidden.weight"]
    assert output_embeddings(llama(hf.LlamaForSequenceClassification)) is None


@pytest.mark.parametrize("groups_of", METHODS)
@pytest.mark.parametrize("targets", [None, ["q_proj"]])
class TestWhyNothingTrains:
    @pytest.mark.parametrize("layer", [bnb.nn.Linear4bit, bnb.nn.Linear8bitLt])
    def test_a_quantized_base(self, groups_of, targets, layer):
        model = llama()
        for name, each in list(model.model.named_modules()):
            if isinstance(each, nn.Linear):
                options = {"has_fp16_weights": False} if layer is bnb.nn.Linear8bitLt else {}
                model.model.set_submodule(name, layer(each.in_features, each.out_features, bias=False, **options))
        with pytest.raises(ValueError, match=r"q_proj.*are quantized.*without its quantization_config"):
            groups_of(model.to("cpu"), target_modules=targets)

    def test_only_adapters_train(self, groups_of, targets):
        model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
        with pytest.raises(ValueError, match=r"adapters train in their place.*lora_param_groups.*merge_and_unload"):
            groups_of(model, target_modules=targets)
        assert groups_of(model.merge_and_unload().requires_grad_(), target_modules=targets)[1]["params"]

    def test_a_frozen_model(self, groups_of, targets):
        with pytest.raises(ValueError, match=r"are frozen\. Call requires_grad_"):
            groups_of(llama().requires_grad_(False), target_modules=targets)
