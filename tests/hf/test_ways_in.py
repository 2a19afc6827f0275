"""Every way in gives the same run, and a subclass's groups mean what they mean to torch's AdamW."""

import pytest
import torch
from transformers import Trainer, TrainerCallback

import altopt.hf
from altopt.recipes import METHODS
from tests.hf.trainers import DATA, Replay, arguments, distance, llama, loss_of, trained, weights

SETTINGS = {"max_steps": 4, "max_grad_norm": 0.5, "adam_beta1": 0.8, "adam_epsilon": 1e-6}
OPTIONS = {
    "galore_muon": {"rank": 8, "update_proj_gap": 3, "state_bits": 4},
    "galore_adamw_8bit": {"rank": 8, "update_proj_gap": 3, "min_8bit_size": 128},
    "galore_adamw": {"rank": 8},
    "adamw_8bit": {"min_8bit_size": 128},
    "muon": {"ns_coefficients": (2, -1.5, 0.5)},
    "scaled_adamw": {"b_lr_ratio": 2},
    "scaled_sgd": {},
}


def typed(options):
    return ",".join(f"{key}={value}" for key, value in options.items())


@pytest.mark.parametrize("method", METHODS)
def test_with_the_same_options_every_way_reaches_the_same_weights(method, tmp_path):
    def trainer(**changes):
        extras = {key: changes.pop(key) for key in ("callbacks",) if key in changes}
        model = llama(method, dtype=torch.bfloat16 if method == "galore_adamw_8bit" else torch.float32)
        return Trainer(model, arguments(tmp_path, **SETTINGS | changes), train_dataset=DATA, **extras)

    options, projects = OPTIONS[method], METHODS[method].projects
    replay = Replay(first := altopt.hf.attach(trainer(), method=method, **options))
    expected, results = trained(first), {}

    model = (fresh := trainer()).model.train()
    adam = {} if method == "scaled_sgd" else {"betas": (0.8, 0.999), "eps": 1e-6}
    optimizer = altopt.prepare(model, 1e-2, method=method, weight_decay=0.1, **adam, **options)
    replay.again(fresh, optimizer)
    results["prepare"] = weights(model)

    results["optim_args"] = trained(altopt.hf.attach(trainer(optim_args=typed({"method": method, **options}))))
    with altopt.hf.install(method=method, **options):
        results["install with options"] = trained(trainer(optim="sgd"))

    spelt_out = {**METHODS[method].tuned, **options}
    passes = {"fused_head": True} | ({"low_rank_backward": True} if projects else {})
    results["attach by name"] = trained(altopt.hf.attach(trainer(), method, **spelt_out, **passes))
    with altopt.hf.install():
        text = typed(
            {"method": method, **spelt_out, **passes} | ({"state_bits": 32} if method == "scaled_adamw" else {})
        )
        results["install"] = trained(trainer(optim="adamw_8bit", optim_args=text))
    by_argument = trainer(callbacks=[altopt.hf.LowRankBackward()] * projects)
    by_argument.optimizer_cls_and_kwargs = altopt.hf.optimizer(method, by_argument.args, **spelt_out)
    altopt.fuse_head(by_argument.model)
    results["optimizer"] = trained(by_argument)
    assert not torch.equal(expected, weights(trainer().model))
    assert [way for way, result in results.items() if not torch.equal(result, expected)] == []


def test_attach_with_nothing_resumes_and_leaves_a_plain_model_even_after_an_error(tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 3:
                raise InterruptedError

    def trainer(**changes):
        return altopt.hf.attach(Trainer(llama(), arguments(tmp_path, **SETTINGS | changes), train_dataset=DATA))

    expected, stopped = trained(trainer()), trainer(save_strategy="steps", save_steps=2)
    stopped.add_callback(Interrupt())
    with pytest.raises(InterruptedError):
        stopped.train()
    loss_of(stopped.model).backward()
    assert {type(param.grad) for param in stopped.model.parameters()} == {torch.Tensor}
    assert torch.equal(trained(trainer(), resume_from_checkpoint=True), expected)


def test_what_the_trainer_cannot_take_is_refused_before_any_step(tmp_path):
    def trainer():
        return Trainer(llama(), arguments(tmp_path), train_dataset=DATA)

    for option, advice in [("lr", "set learning_rate in"), ("weight_decay", "set weight_decay in"), ("x", "it takes")]:
        with pytest.raises(TypeError, match=advice):
            altopt.hf.attach(trainer(), **{option: 1})
    altopt.prepare((prepared := trainer()).model, 1e-3)
    with pytest.raises(ValueError, match="prepared already"):
        altopt.hf.attach(prepared).train()
    (on_two_gpus := altopt.hf.attach(trainer())).args._n_gpu = 2
    with pytest.raises(ValueError, match=r"sees 2 GPUs.*torchrun --nproc-per-node 2"):
        on_two_gpus.train()
    with altopt.hf.install(), altopt.hf.install(rank=4), pytest.raises(ValueError, match="installed already"):
        altopt.hf.install(rank=8)


class ThreeGroups(Trainer):
    """The second block, the table and all else, each with its own rate and schedule."""

    schedules = (lambda _: 0.0, lambda step: 0.5**step, lambda _: 1.0)

    def create_optimizer(self, model=None):
        kind, keywords = self.get_optimizer_cls_and_kwargs(self.args, self.model)
        block, table = list(self.model.model.layers[1].parameters()), self.model.get_input_embeddings().weight
        rest = [param for param in self.model.parameters() if not any(param is each for each in [*block, table])]
        groups = [{"params": block}, {"params": [table], "lr": 1e-3}, {"params": rest, "lr": keywords["lr"]}]
        self.optimizer = self.optimizer or kind(groups, **keywords | {"weight_decay": 0.0})
        return self.optimizer

    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, list(self.schedules))
        return self.lr_scheduler


class Rates(TrainerCallback):
    """Each parameter's rate at each step, and which parameters the first groups hold."""

    def __init__(self):
        self.by_step = []

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
        names = {param: name for name, param in model.named_parameters()}
        self.by_step.append({names.get(p): group["lr"] for group in optimizer.param_groups for p in group["params"]})
        self.leading = [{names.get(param) for param in group["params"]} for group in optimizer.param_groups[:3]]


@pytest.mark.parametrize(
    ("optim", "optim_args"),
    [("adamw_8bit", None), ("galore_adamw", "rank=8,low_rank_backward=true"), ("adamw_8bit", "method=muon,lr=4e-2")],
)
def test_a_subclasss_order_rates_and_schedules_reach_the_weights_that_they_reach_under_torch(
    optim, optim_args, tmp_path
):
    def run(resume=None, **changes):
        args, rates = arguments(tmp_path, max_steps=3, save_strategy="steps", save_steps=1, **changes), Rates()
        trainer = ThreeGroups(llama(), args, train_dataset=DATA, callbacks=[rates])
        return trained(trainer, resume_from_checkpoint=resume), rates

    theirs, expected = run(optim="adamw_torch")
    with altopt.hf.install():
        ours, found = run(optim=optim, optim_args=optim_args)
        assert torch.equal(run(str(tmp_path / "checkpoint-1"), optim=optim, optim_args=optim_args)[0], ours)
    faster = 4 if "muon" in str(optim_args) else 1
    for rates, torchs in zip(found.by_step, expected.by_step, strict=True):
        assert rates == pytest.approx(
            {name: rate * (faster if "_proj" in name else 1) for name, rate in torchs.items()}
        )
    assert all(part <= whole for part, whole in zip(found.leading, expected.leading, strict=True))
    assert optim_args or distance(ours, theirs, weights(llama())) < 1e-3


def test_a_checkpoint_whose_groups_had_their_own_rates_converts(tmp_path):
    def trainer(optim):
        args = arguments(tmp_path / optim, max_steps=4, save_strategy="steps", save_steps=2, optim=optim)
        return ThreeGroups(llama(), args, train_dataset=DATA)

    expected = trained(trainer("adamw_torch"))
    with altopt.hf.install():
        new = trainer("adamw_8bit")
        converted = altopt.hf.convert_checkpoint(new, tmp_path / "adamw_torch/checkpoint-2", tmp_path / "converted")
        assert distance(trained(new, resume_from_checkpoint=converted), expected, weights(llama())) < 1e-3


class OwnScheduler(torch.optim.lr_scheduler.LRScheduler):
    """It keeps a list that only it knows."""

    def __init__(self, optimizer):
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self):
        return [peak * self.last_epoch / 4 for peak in self.peaks]


@pytest.mark.parametrize("kind", ["its own class", "the Trainer's", "with a further group"])
def test_a_subclasss_scheduler_reaches_every_weight_in_a_second_run_and_a_resumed_one(kind, tmp_path):
    class Subclass(Trainer):
        def create_optimizer(self, model=None):
            if self.optimizer is None and super().create_optimizer() and kind == "with a further group":
                self.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
            return self.optimizer

        def create_scheduler(self, num_training_steps, optimizer=None):
            if kind == "its own class":
                self.lr_scheduler = OwnScheduler(self.optimizer)
            return super().create_scheduler(num_training_steps, optimizer)

    def rates(ours):
        args, seen = arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=1), Rates()
        trainer = Subclass(llama(), args, train_dataset=DATA, callbacks=[seen])
        for resume in (None, None, str(tmp_path / "checkpoint-1")):
            (altopt.hf.attach(trainer) if ours and trainer.optimizer is None else trainer).train(resume)
        return seen.by_step

    assert rates(True) == rates(False)
