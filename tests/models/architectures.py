"""Every architecture in transformers' auto mappings that builds on `meta`, two layers deep."""

import re
from pathlib import Path

import torch
import transformers as hf
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

EXPERTS, LABELS = 19, 43
"""No default config has a size like these, so a weight's shape shows what it is for."""

_DEPTH = re.compile(r"(num|n)_(\w+_)?layers?|\w*(en|de)coder_layers|layers|depth")
_SET = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), EXPERTS),
    **dict.fromkeys(("encoder_sparse_step", "decoder_sparse_step", "expert_layer_period"), 1),
    "expert_layer_offset": 0,
    "enable_moe_block": True,
    "zero_expert_num": 0,
    "num_kv_shared_layers": 0,
    "num_frames": 2,
}
_IF_NONE = {"head_dim": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_shared_experts": 1}
_IF_NONE |= {"vocab_size": 1009, "prediction_length": 4, "vocabulary_map": {"<image>": 1}}
_ARGUMENTS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "lfm2_moe": {"num_hidden_layers": 2, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
}


def configs_in(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, hf.PreTrainedConfig):
            yield from configs_in(value)


def _config(kind):
    config = hf.AutoConfig.for_model(kind, **_ARGUMENTS.get(kind, {}))
    depth = 100 if kind.startswith(("gemma3n", "gemma4", "inkling_mm")) else 2  # Their options refer to later layers.
    for values in map(vars, configs_in(config)):
        for key, value in values.items():
            if _DEPTH.fullmatch(key) and type(value) is int:
                values[key] = min(value, depth)
            elif key in _SET or (value is None and key in _IF_NONE):
                values[key] = (_SET | _IF_NONE)[key]
            elif key == "first_k_dense_replace" and value:
                values[key] = 1
            elif key == "mlp_layer_types" and value:
                values[key] = [value[0]] + [value[-1]] * (len(value) - 1)
    config.num_labels = LABELS
    return config


def _built(name, whole):
    cls = getattr(hf, name)
    return cls(next((each for each in configs_in(whole) if type(each) is cls.config_class), whole))


def _or_none(build, *args, **kwargs):
    """Some need a package that is not installed, or a config that has no default."""
    try:
        with torch.device("meta"), no_init_weights():
            return build(*args, **kwargs)
    except Exception:  # noqa: BLE001
        return None


def _adds_little(name):
    """Whether it is a bare body, or has a head that it shares with Llama's class for that task."""
    bases = [base.__name__ for base in getattr(hf, name).__bases__]
    is_shared = bases[0].startswith("GenericFor") and "Llama" not in name
    return is_shared or (name.endswith("Model") and "Head" not in name)


def architectures():
    """Pairs of a model type and a model: each type with every head of its own, or else its bare body."""
    classes = {}
    for key, mapping in vars(modeling_auto).items():
        for kind, names in mapping.items() if re.fullmatch(r"MODEL_.*MAPPING_NAMES", key) else ():
            classes.setdefault(kind, set()).update([names] if isinstance(names, str) else names)
    for kind, names in sorted(classes.items()):
        config, built = _or_none(_config, kind), False
        for adds_little, name in sorted((bool(_or_none(_adds_little, name)), name) for name in names):
            if not (built and adds_little) and (model := _or_none(_built, name, config)):
                built = True
                yield kind, model


_TINY = {
    r"hidden_size|d_model|n_embd|emb_dim|(\w+_)?embed_dim|embedding_(size|dim)|lru_width|word_embed_proj_dim": 64,
    r"attention_hidden_size|(in|out)put_embedding_size|hidden_size_per_layer_input|projection_dim": 64,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|d_inner|dff|dim_ff|\w*lora_rank": 32,
    r"\w*num_(attention_|key_value_|kv_)?heads|(mamba_)?n_heads?|\w+coder_attention_heads|linear_num_\w+_heads": 2,
    r"\w*head_dim|dim_head|(mamba_)?d_head|kv_channels": 32,
    r"rotary_dim|\w*chunk_size|\w*state_size|mamba_d_state": 16,
    r"\w*vocab_size\w*": 101,
    r"(n|topk)_groups?|(mamba_)?expand": 1,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
}


def _shrink(config):
    for values in map(vars, configs_in(config)):
        for key, value in values.items():
            sizes = [size for pattern, size in _TINY.items() if re.fullmatch(pattern, key)]
            if sizes and type(value) is int:
                values[key] = min(value, sizes[-1])
            elif key.endswith("_token_id") and type(value) is int and value > 100:
                values[key] = 1
        values["is_decoder"] = True
    return config


def tiny_causal_models(kinds=""):
    """Pairs of a model type and a causal language model with real weights, for each type that these sizes suit.

    Only those are built whose source has a match for the pattern `kinds`.
    """
    for kind, name in sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()):
        folder = Path(hf.__file__).parent / "models" / model_type_to_module_name(kind)
        if kinds and not any(re.search(kinds, each.read_text("utf-8")) for each in folder.glob("modeling_*.py")):
            continue
        config = _or_none(lambda kind=kind: _shrink(_config(kind)))
        if (model := _or_none(_built, name, config)) and sum(each.numel() for each in model.parameters()) < 3e6:
            torch.manual_seed(0)
            yield kind, _built(name, config)
