"""`VcasTrainer`, on one process and under DDP."""

import copy
import itertools

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import altopt.vcas
from altopt.vcas import VcasSampleArguments, VcasSampleScheme
from tests.distributed.ranks import run_ranks
from tests.vcas import models
from tests.vcas.statistics import assert_unbiased, gradient

transformers = pytest.importorskip("transformers")
LOGS = {"steps", "s", "act_ratio_first", "act_ratio_last", "w_ratio[0]", "sgd_var", "act_var", "w_var"}
QUICK = {"cal_var_freq": 2, "s_update_step": 0.2, "w_ratio_mul": 0.7}
NEVER_MOVES = {"cal_var_freq": 2, "s_update_step": 0.0, "w_ratio_mul": 1.0, "act_sched_decay": 1.0}


def examples(count=22):
    """In batches of four, the last is short."""
    ids = torch.randint(1, models.VOCABULARY, (count, models.TOKENS), generator=torch.Generator().manual_seed(3))
    return [{"input_ids": row, "labels": row[0] % 2, "unused": "text"} for row in ids]


class Stream(torch.utils.data.IterableDataset):
    """Remembers its place, so that any other reader would take examples away."""

    def __init__(self):
        self.rows, self.place = examples(), 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.rows[self.place % len(self.rows)]


def arguments(folder, **options):
    defaults = {"per_device_train_batch_size": 4, "max_steps": 7, "learning_rate": 1e-2, "save_strategy": "no"}
    return transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **defaults | options)


def new_model():
    torch.manual_seed(0)
    return models.bert_model()


def new_trainer(args, settings=QUICK, dataset=None, **options):
    scheme = VcasSampleScheme(VcasSampleArguments(**settings), seed=0)
    return altopt.vcas.VcasTrainer(new_model(), scheme, args, None, dataset or examples(), **options)


def probes(trainer):
    return [logs for logs in trainer.state.log_history if "flops_ratio" in logs]


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_the_parser_reads_the_arguments():
    parser = transformers.HfArgumentParser(VcasSampleArguments)
    assert parser.parse_args_into_dataclasses(["--cal_var_m", "3"]) == (VcasSampleArguments(cal_var_m=3),)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (examples, {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}),
        (examples, {"train_sampling_strategy": "group_by_length"}),
        (Stream, {}),
    ],
    ids=["accumulation", "by-length", "stream"],
)
def test_probes_leave_no_trace_on_training(tmp_path, dataset, options):
    plain = transformers.Trainer(new_model(), arguments(tmp_path, **options), train_dataset=dataset())
    plain.train()
    probed = new_trainer(arguments(tmp_path, **options), NEVER_MOVES, dataset())
    probed.train()
    assert_same_weights(probed, plain)
    assert [logs["steps"] for logs in probes(probed)] == [0, 2, 4, 6]
    assert probes(probed)[0].keys() >= LOGS | {"flops_ratio_tmp", "flops_ratio"}


@pytest.mark.parametrize("dataset", [examples, Stream])
def test_each_probe_reads_new_batches(tmp_path, dataset):
    trainer = new_trainer(arguments(tmp_path, learning_rate=0.0, max_steps=3), dataset=dataset())
    seen = []
    trainer.model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(str(kwargs["input_ids"])) if trainer.sample_scheme.cal_var else None,
        with_kwargs=True,
    )
    trainer.train()
    assert (len(seen), len(set(seen))) == (12, 4)


@pytest.mark.parametrize("dataset", [examples, Stream])
@pytest.mark.parametrize("step", [3, 4])
def test_resumes_bit_for_bit_with_our_optimizer(tmp_path, dataset, step):
    def trainer():
        args = arguments(tmp_path, save_strategy="steps", save_steps=step)
        return new_trainer(args, dataset=dataset(), optimizer_cls_and_kwargs=(altopt.AdamW8bit, {"lr": 1e-2}))

    whole = trainer()
    whole.train()
    resumed = trainer()
    resumed.train(str(tmp_path / f"checkpoint-{step}"))
    assert_same_weights(resumed, whole)
    assert probes(resumed) == probes(whole)
    assert whole.sample_scheme.act_ratio_sched[0] < 1


def test_with_a_table_and_stepping_during_backward(tmp_path):
    table = pytest.importorskip("datasets").Dataset.from_list(examples())
    trainers = [
        new_trainer(
            arguments(tmp_path, max_steps=3, max_grad_norm=0),
            dataset=table,
            optimizer_cls_and_kwargs=(altopt.AdamW8bit, {"lr": 1e-2}),
            callbacks=callbacks,
        )
        for callbacks in ([], [altopt.hf.StepInBackward()])
    ]
    for trainer in trainers:
        torch.manual_seed(0)
        trainer.train()
    assert_same_weights(*trainers)
    assert len(probes(trainers[1])) == 2


def test_a_checkpoint_without_a_scheme_warns(tmp_path):
    args = arguments(tmp_path, save_strategy="steps", save_steps=1, max_steps=2)
    transformers.Trainer(new_model(), args, train_dataset=examples()).train()
    with pytest.warns(altopt.AltoptWarning, match="has no vcas_scheme"):
        new_trainer(args).train(str(tmp_path / "checkpoint-1"))


def test_fixed_ratios_are_not_adapted(tmp_path):
    trainer = new_trainer(arguments(tmp_path, max_steps=2, bf16=True))
    trainer.sample_scheme.set_ratios(act=0.5, weight=0.5)
    trainer.train()
    assert not probes(trainer)
    assert trainer.sample_scheme.act_ratio_sched == [0.5, 0.5]


def test_trainers_arguments_pass_through(tmp_path):
    tokenizer, args = transformers.ByT5Tokenizer(), arguments(tmp_path, max_steps=1)
    options = {"args": args, "train_dataset": examples(), "data_collator": transformers.default_data_collator}
    trainer = altopt.vcas.VcasTrainer(
        model_init=new_model, tokenizer=tokenizer, compute_metrics=lambda _: {"answer": 42}, **options
    )
    trainer.train()
    assert trainer.processing_class is tokenizer
    assert probes(trainer)[0].keys() >= LOGS
    assert trainer.evaluate(examples(4))["eval_answer"] == 42


def test_a_collator_is_copied_without_its_model(tmp_path):
    trainer = new_trainer(arguments(tmp_path, remove_unused_columns=False))
    trainer.data_collator = transformers.DataCollatorForSeq2Seq(None, model=trainer.model)
    collator = trainer._new_probe_batches().collator
    assert collator is not trainer.data_collator
    assert collator.model is trainer.model


def test_bad_input(tmp_path):
    args = arguments(tmp_path)
    with pytest.raises(TypeError, match="second argument"):
        altopt.vcas.VcasTrainer(new_model(), args)
    with pytest.raises(ValueError, match="another model"):
        altopt.vcas.VcasTrainer(new_model(), altopt.vcas.apply(new_model()), args)
    once = Stream()
    once.source = (each for each in itertools.count())
    with pytest.raises(ValueError, match="probe_dataset"):
        new_trainer(args, dataset=once).train()
    trainer = new_trainer(arguments(tmp_path, max_steps=1), dataset=once, probe_dataset=examples())
    trainer.train()
    assert len(probes(trainer)) == 1


def _train_on_a_rank(folder):
    def trainer():
        options = {"max_steps": 4, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3}
        return new_trainer(arguments(folder, ddp_backend="gloo", **options), dataset=examples(80))

    try:
        whole = trainer()
        whole.train()
        torch.distributed.barrier()
        resumed = trainer()
        resumed.train(f"{folder}/checkpoint-3")
        assert isinstance(whole.model_wrapped, DistributedDataParallel)
        assert_same_weights(resumed, whole)
        return str(whole.sample_scheme.state_dict()), probes(whole), whole.model.classifier.weight.tolist()
    finally:
        import accelerate

        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_all_ranks_hold_the_same_ratios(tmp_path):
    first, second = run_ranks(2, _train_on_a_rank, str(tmp_path))
    assert first == second
    assert first[1][-1]["act_var"] > 0


def _sample_on_a_rank(recompute):
    model, x = models.Stack(), [models.features() for _ in range(2)][torch.distributed.get_rank()]
    plain = DistributedDataParallel(copy.deepcopy(model))
    exact = gradient(plain, lambda: plain(x).square().mean())
    replica = DistributedDataParallel(model)
    scheme = altopt.vcas.apply(model, checkpoint=recompute)
    scheme.adapt(lambda x: replica(x).square().mean(), [x, -x])
    scheme.set_ratios(act=0.55, weight=0.5)
    grads = [gradient(replica, lambda: replica(x).square().mean()) for _ in range(64)]
    assert_unbiased({name: torch.stack([each[name].flatten() for each in grads]).double() for name in exact}, exact)
    return grads[-1]


@pytest.mark.parametrize("recompute", [False, True])
def test_unbiased_under_ddp(recompute):
    torch.testing.assert_close(*run_ranks(2, _sample_on_a_rank, recompute), rtol=0, atol=0)
