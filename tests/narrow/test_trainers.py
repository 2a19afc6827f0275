"""Narrow weights in the Trainer and in TRL."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

import altopt
import altopt.hf
from altopt.narrow.model import narrow_weights_of
from tests.hf.trainers import DATA, ROWS, arguments, llama, logged, tokenizer
from tests.narrow.models import saved

OPTIONS = {"rank": 8, "update_proj_gap": 4, "weight_bits": 4}
TYPED = "rank=8,update_proj_gap=4,weight_bits=4"


def test_every_way_in_trains_alike(tmp_path):
    def result_of(trainer):
        trainer.train()
        assert len(narrow_weights_of(trainer.model)) == 14
        return saved(trainer.model)

    args = arguments(tmp_path, max_steps=2, data_seed=0)
    wanted = result_of(altopt.hf.attach(Trainer(llama(), args, train_dataset=DATA), "galore_adamw", **OPTIONS))
    factory = {"optimizer_cls_and_kwargs": altopt.hf.optimizer("galore_adamw", args, **OPTIONS)}
    trainer = Trainer(llama(), args, train_dataset=DATA, callbacks=[altopt.hf.LowRankBackward()], **factory)
    assert torch.equal(result_of(trainer), wanted)
    with altopt.hf.install():
        args = arguments(tmp_path, max_steps=2, data_seed=0, optim="galore_adamw", optim_args=TYPED)
        assert not narrow_weights_of(Trainer(llama(), args, eval_dataset=DATA).model)
        trainer = Trainer(args=args, model_init=lambda: llama(), train_dataset=DATA)
        assert narrow_weights_of(trainer.model)
        assert torch.equal(result_of(trainer), wanted)


def test_checkpoints_resume_and_the_best_model_is_loaded(tmp_path):
    def trainer_for(**options):
        settings = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
        args = arguments(tmp_path, max_grad_norm=1.0, gradient_accumulation_steps=2, **settings, **options)
        return altopt.hf.attach(Trainer(llama(), args, train_dataset=DATA, eval_dataset=DATA[:4]), **OPTIONS)

    (whole := trainer_for()).train()
    whole.save_model(tmp_path / "final")
    assert torch.equal(saved(AutoModelForCausalLM.from_pretrained(tmp_path / "final")), saved(whole.model))
    assert logged(whole, "eval_loss")[1] < logged(whole, "eval_loss")[0]
    halfway = saved(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3"))
    (resumed := trainer_for()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert logged(resumed, "loss")[3:] == pytest.approx(logged(whole, "loss")[3:], rel=0.02)
    (worst := trainer_for(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)).train()
    assert torch.equal(saved(worst.model), halfway)


def dpo_trainer(folder, model, reference, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data = datasets.Dataset.from_list([{"prompt": "1 2 3 ", "chosen": "4 5 6", "rejected": "9 7 8"}] * 4)
    args = arguments(folder, trl.DPOConfig, bf16=False, max_steps=2, learning_rate=1e-9, **options)
    return trl.DPOTrainer(model, reference, args, train_dataset=data, processing_class=tokenizer())


@pytest.mark.parametrize("way", ["weight_bits", "quantize", "fewer targets", "precomputed"])
def test_only_training_parts_a_model_from_its_reference(tmp_path, way):
    model = llama() if way == "weight_bits" else altopt.quantize(llama())
    reference = llama() if way in ("weight_bits", "quantize") else altopt.quantize(llama())
    trainer = dpo_trainer(tmp_path, model, reference, precompute_ref_log_probs=way == "precomputed")
    options = {"weight_bits": {"weight_bits": 4}, "fewer targets": {"target_modules": "mlp"}}.get(way, {})
    altopt.hf.attach(trainer, rank=8, **options).train()
    assert logged(trainer, "loss") == pytest.approx([0.693147] * 2, abs=1e-4)
    assert torch.equal(saved(reference), saved(llama()))


def test_a_reference_that_was_scored_on_floats_is_refused(tmp_path):
    trainer = dpo_trainer(tmp_path, llama(), llama(), precompute_ref_log_probs=True)
    with pytest.raises(ValueError, match=r"scored the reference on float weights.*altopt\.quantize"):
        altopt.hf.attach(trainer, **OPTIONS)
    assert not narrow_weights_of(trainer.model)


def test_fsdp_is_refused_at_set_up(tmp_path):
    trainer = Trainer(llama(), arguments(tmp_path), train_dataset=DATA)
    trainer.args.fsdp = True
    with pytest.raises(ValueError, match="narrow weights cannot be sharded"):
        altopt.hf.attach(trainer, **OPTIONS)


@pytest.mark.gpu(needs=1)
@pytest.mark.parametrize("mover", ["the Trainer", "to", "cuda", "device_map"])
def test_the_floats_never_reach_the_gpu_whoever_moves_the_model(tmp_path, mover):
    floats = (model := llama(hidden_size=128, intermediate_size=256)).num_parameters() * 4
    model.save_pretrained(tmp_path)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with altopt.hf.install(**OPTIONS):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": 0} if mover == "device_map" else None)
        {"to": lambda: model.to("cuda"), "cuda": model.cuda}.get(mover, model.train)()
        trainer = Trainer(model, args := arguments(tmp_path, use_cpu=False, max_steps=1), train_dataset=DATA)
        assert model.lm_head.weight.is_cuda
        assert torch.cuda.max_memory_allocated() - before < 0.2 * floats
        if mover == "to":
            teacher, args._n_gpu = llama().cuda(), 1
            assert narrow_weights_of(teacher)
            trainer.train()
            assert not narrow_weights_of(teacher) + narrow_weights_of(llama().cuda())
            torch.testing.assert_close(teacher(ROWS.cuda()).logits.cpu(), llama()(ROWS).logits, atol=1e-4, rtol=0)
