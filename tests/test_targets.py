"""One reading of `target_modules` for every method."""

import pytest
from torch import nn
from transformers.trainer_utils import check_target_module_exists

import altopt


def block(**children):
    return nn.ModuleDict({name: nn.Linear(8, 8) if child is None else child for name, child in children.items()})


def towers():
    visual = block(attn=block(qkv=None, proj=None), mlp1=block(fc1=None))
    language = block(self_attn=block(q_proj=None, o_proj=None), mlp=block(dense=None, dense_up=None))
    return block(visual=visual, language=language, lm_head=None)


def by_groups(groups):
    return {name.removesuffix(".weight") for name in groups[1]["param_names"]}


METHODS = {
    "galore": lambda targets: by_groups(altopt.galore_param_groups(towers(), 2, target_modules=targets)),
    "muon": lambda targets: by_groups(altopt.muon_param_groups(towers(), targets)),
    "experts": lambda targets: set(altopt.lora.expert_usage(altopt.add_moe_lora(towers(), targets))),
}
LINEAR = [name for name, module in towers().named_modules() if isinstance(module, nn.Linear)]
pytestmark = pytest.mark.parametrize("taken", METHODS.values(), ids=METHODS)


@pytest.mark.parametrize(
    "targets",
    [["attn", "mlp"], ["_proj"], ["q_"], ["fc"], ["visual"], [".*attn.*"], r".*\.[qo]_proj", ["lm_head"]],
    ids=str,
)
def test_it_takes_what_the_trainer_takes(taken, targets):
    assert taken(targets) == {name for name in LINEAR if check_target_module_exists(targets, name)}


@pytest.mark.parametrize("targets", ["all", "all_linear", ["all-linear"], ["all"], " ALL-linear"], ids=str)
def test_each_spelling_of_all(taken, targets):
    assert taken(targets) == set(LINEAR) - {"lm_head"}


@pytest.mark.parametrize("targets", ["mlp,self_attn", "mlp, self_attn,", ["mlp,self_attn"]], ids=str)
def test_names_with_commas(taken, targets):
    assert taken(targets) == taken(["mlp", "self_attn"])


def test_a_comma_in_a_pattern_stays(taken):
    assert taken(r".*\.\w{1,2}_proj") == taken(["q_proj", "o_proj"])


def test_a_layers_whole_name_takes_no_longer_one_and_says_so(taken):
    with pytest.warns(altopt.AltoptWarning, match="leaves out 'language.mlp.dense_up'"):
        assert taken(["dense"]) == {"language.mlp.dense"}
    with pytest.warns(altopt.AltoptWarning, match="leaves out 'language.self_attn.q_proj'"):
        assert taken(["proj"]) == {"visual.attn.proj"}
    assert taken([".*[.]dense"]) == {"language.mlp.dense"}


@pytest.mark.parametrize("targets", [["q_proj", "v_prog"], "all-linear,v_prog", ["v_prog"]], ids=str)
def test_a_target_that_matches_nothing_is_refused_by_name(taken, targets):
    with pytest.raises(ValueError, match=r"target_modules \['v_prog'\]"):
        taken(targets)
