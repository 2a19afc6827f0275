"""A `transformers.Trainer` with a sampled backward pass."""

import copy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from altopt._warnings import warn
from altopt.hf.vcas_batches import ProbeBatches
from altopt.models.stand_in import data_parallel_refusal
from altopt.vcas.scheme import VcasSampleScheme

SCHEME_FILE = "vcas_scheme.pt"
_FIRST_SAMPLED_STEP = 2


class VcasTrainer(Trainer):
    """Samples the backward pass, and logs VCAS's figures at every `cal_var_freq`-th optimizer step.

    After `sample_scheme` come `Trainer`'s own arguments. Without a scheme, it adapts by itself, and logs at step 2 too.
    With one that is not adaptive, or with a `probe_dataset`, it probes before those steps, on that data or else on the
    training data. A scheme that is not applied yet is applied to the model.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        sample_scheme: VcasSampleScheme | None = None,
        *args: Any,
        tokenizer: Any = None,
        probe_dataset: Any = None,
        **kwargs: Any,
    ) -> None:
        if sample_scheme is not None and not isinstance(sample_scheme, VcasSampleScheme):
            raise TypeError(
                f"VcasTrainer's second argument is a VcasSampleScheme, not a {type(sample_scheme).__name__}; "
                "pass the TrainingArguments third, or as args="
            )
        if tokenizer is not None:
            if kwargs.get("processing_class") is not None:
                raise ValueError("tokenizer is another name for processing_class: pass only one of them")
            kwargs["processing_class"] = tokenizer
        super().__init__(model, *args, **kwargs)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError("VcasTrainer runs in one process or under DDP, not under FSDP or DeepSpeed")
        if self.args.n_gpu > 1:
            raise ValueError(data_parallel_refusal("VcasTrainer", self.args.n_gpu))
        self.sample_scheme = sample_scheme or VcasSampleScheme(adaptive=probe_dataset is None, seed=self.args.seed)
        if probe_dataset is not None:
            self.sample_scheme.give_way()
            if self.sample_scheme.adaptive:
                raise ValueError("a scheme with adaptive=True takes no probes, so probe_dataset would be ignored")
        self.probe_dataset = probe_dataset
        self._apply_scheme()
        self._probe_batches: ProbeBatches | None = None
        self._probed_step = -1

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        scheme, step = self.sample_scheme, self.state.global_step
        is_due = step % scheme.args.cal_var_freq == 0 or (scheme.adaptive and step == _FIRST_SAMPLED_STEP)
        if not scheme.fixed and is_due and step != self._probed_step:
            self._probed_step = step
            if not scheme.adaptive:
                self._probe(model, step)
            else:
                self.log(scheme.logs(loss_scale=self._loss_scale()) | {"steps": step})
        return super().training_step(model, inputs, num_items_in_batch)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        self._apply_scheme()
        self._probed_step = -1
        self._prepare_probes(batch_size)
        return super()._inner_training_loop(batch_size, *args, **kwargs)

    def _prepare_probes(self, batch_size: int | None = None) -> None:
        """This runs before training begins, while a stream is still at its start."""
        scheme = self.sample_scheme
        self._probe_batches = None if scheme.fixed or scheme.adaptive else self._new_probe_batches(batch_size)

    def _loss_scale(self) -> float:
        return self.accelerator.scaler.get_scale() if self.accelerator.scaler else 1.0

    def _apply_scheme(self) -> None:
        """`model_init` makes a new model for each run, and the scheme moves to it."""
        scheme, former = self.sample_scheme, self.sample_scheme.installation
        if former and not set(former.layers()).isdisjoint(self.model.modules()):
            return
        if former and self.model_init is None:
            raise ValueError("sample_scheme is applied to another model than the one to train")
        fixed = (scheme.act_ratio_sched, scheme.w_ratio_list) if former and scheme.fixed else None
        block_class, checkpoint = (former.block_class, former.checkpoints) if former else (None, False)
        scheme.remove()
        scheme.install(self.model, block_class, checkpoint=checkpoint)
        if fixed:
            scheme.set_ratios(*fixed)

    def _new_probe_batches(self, batch_size: int | None = None) -> ProbeBatches:
        shared = self.probe_dataset is None or self.probe_dataset is self.train_dataset
        dataset, collator = self.train_dataset if shared else self.probe_dataset, self.data_collator
        if dataset is None:
            raise ValueError("VcasTrainer needs a train_dataset, or a probe_dataset, to probe")
        if _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, description="Probing")
        else:
            collator = self._get_collator_with_removed_columns(collator, description="Probing")
        size = batch_size or self._train_batch_size
        batches = ProbeBatches(dataset, collator, size, self.args, self.model, shared)
        if not batches.streams and isinstance(sampler := self._get_train_sampler(dataset), LengthGroupedSampler):
            batches.follow(sampler)
        return batches

    def _probe(self, model: nn.Module, step: int) -> None:
        def loss_fn(batch: Any) -> Tensor:
            items = self._get_num_items_in_batch([batch], self.args.device)
            with self.compute_loss_context_manager():
                # A copy, because `compute_loss` may take the labels out.
                return self.compute_loss(model, self._prepare_inputs(copy.copy(batch)), num_items_in_batch=items)

        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()  # A schedule-free optimizer swaps the weights for evaluation.
        args = self.sample_scheme.args
        self._probe_batches = self._probe_batches or self._new_probe_batches()
        batches = self._probe_batches.take(step // args.cal_var_freq, args.cal_var_m)
        logs = self.sample_scheme.adapt(loss_fn, batches, loss_scale=self._loss_scale())
        self.log(logs | {"steps": step})

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.sample_scheme.state_dict(), Path(output_dir, SCHEME_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            if (path := Path(checkpoint, SCHEME_FILE)).is_file():
                self.sample_scheme.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
                if self._probe_batches is None:  # The checkpoint may be that of a run that probed.
                    self._prepare_probes()
            else:
                warn(f"{checkpoint} has no {SCHEME_FILE}, so VCAS starts from its present ratios")
        super()._load_optimizer_and_scheduler(checkpoint)


def _is_table(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(dataset, datasets.Dataset)
