"""Which parameters `galore_param_groups` projects."""

import pytest
import torch
import transformers as hf
from torch import nn

import altopt

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=True))


def projected(model, **options):
    groups = altopt.galore_param_groups(model, rank=2, **options)
    listed = [id(param) for group in groups for param in group["params"]]
    assert sorted(listed) == sorted(id(param) for param in model.parameters() if param.requires_grad)
    return [name.removesuffix(".weight") for group in groups if "rank" in group for name in group["param_names"]]


def leaves(model, **options):
    return " ".join(name.rpartition(".")[2] for name in projected(model, **options))


@pytest.mark.parametrize("targets", [None, "all-linear"])
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (llama, "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        (
            lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=40)),
            "c_attn c_proj c_fc c_proj",
        ),
        (
            lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4)),
            "q_proj k_proj v_proj o_proj gate_up_proj down_proj",
        ),
        (lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)), "query key value dense dense dense"),
        (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), "query key value dense dense dense"),
        (lambda: nn.TransformerEncoderLayer(16, 2, 32), "in_proj_weight out_proj linear1 linear2"),
        (lambda: nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 9)), "1"),
        (lambda: nn.Linear(8, 8), "weight"),
    ],
    ids=["llama", "gpt2", "mixtral", "bert", "bert-mlm", "torch", "sequential", "linear"],
)
def test_the_default_is_the_attention_and_mlp_matrices(build, expected, targets):
    assert leaves(build(), target_modules=targets) == expected


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["q_proj", "self_attn.v_proj"], "q_proj v_proj"),
        (r".*\.(q|up)_proj", "q_proj up_proj"),
        (["mlp"], "gate_proj up_proj down_proj"),
        ({r".*attn\.[kv]_proj"}, "k_proj v_proj"),
        (["attn"], "q_proj k_proj v_proj o_proj"),
        (["lm_head"], "embed_tokens"),
    ],
)
def test_target_modules(targets, expected):
    assert leaves(llama(), target_modules=targets) == expected


@pytest.mark.parametrize(
    ("embeddings", "keys"),
    [("fp32", {"state_bits": 32}), ("8bit", {"state_bits": 8}), ("project", {"rank": 2, "proj_type": "right"})],
)
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_and_the_head_get_the_last_group(embeddings, keys, tied):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=tied))
    *others, tables = altopt.galore_param_groups(model, rank=2, embeddings=embeddings)
    assert tables["param_names"] == ["model.embed_tokens.weight", "lm_head.weight"][: 2 - tied]
    assert tables.items() >= keys.items()
    assert others[1]["param_names"] == altopt.galore_param_groups(model, rank=2)[1]["param_names"]


def test_a_table_with_no_more_rows_than_the_rank_is_not_projected():
    assert leaves(hf.BertModel(hf.BertConfig(**TEXT)), embeddings="project").endswith(
        "word_embeddings position_embeddings"
    )


def test_an_unknown_choice_for_embeddings_is_refused():
    with pytest.raises(ValueError, match="embeddings must be one of 'fp32', '8bit', 'project'"):
        altopt.galore_param_groups(llama(), embeddings="int8")


def test_frozen_weights_are_left_out():
    model = llama()
    model.model.layers[0].self_attn.requires_grad_(False)
    assert leaves(model) == "gate_proj up_proj down_proj"


@pytest.mark.parametrize("targets", [["nothing"], "pro", [], ["norm"]])
def test_an_empty_selection_is_an_error(targets):
    with pytest.raises(ValueError, match=r"nothing to project.*q_proj"):
        projected(llama(), target_modules=targets)


def test_a_target_whose_weights_are_all_frozen_is_refused():
    model = llama()
    model.model.layers[0].self_attn.requires_grad_(False)
    with pytest.raises(ValueError, match=r"cannot project 'attn'.*frozen"):
        projected(model, target_modules=["mlp", "attn"])


@pytest.mark.parametrize("options", [{"proj_type": "stdd"}, {"update_proj_gap": 0}, {"target_modules": "(q"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        projected(llama(), **options)


def test_a_misspelt_target_modules_is_not_taken_for_a_group_key():
    with pytest.raises(TypeError, match="did you mean 'target_modules'"):
        projected(llama(), target_module=["q_proj"])


def test_other_keys_go_to_the_projected_group():
    plain, low_rank = altopt.galore_param_groups(llama(), refresh="svd", lr=0.5)
    assert plain.keys() == {"params", "param_names"}
    expected = {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std", "refresh": "svd", "lr": 0.5}
    assert expected.items() <= low_rank.items()


def test_a_one_dimensional_convolution_is_not_taken_for_experts():
    model = nn.Sequential(nn.Conv1d(5, 16, 3))
    optimizer = altopt.GaLoreAdamW(altopt.galore_param_groups(model, rank=4, target_modules=["0"]))
    model(torch.randn(4, 5, 9)).square().sum().backward()
    optimizer.step()
    assert optimizer.state[model[0].weight]["right_basis"].shape == (15, 4)
