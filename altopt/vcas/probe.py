"""What the passes of one probe measure."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from altopt.kernels.precision import widest_float
from altopt.vcas.sampler import Sampler


@dataclass
class Pass:
    """One backward pass. Layers and blocks go by their index, and may run more than once."""

    sampled: bool
    entries: dict[int, Tensor] = field(default_factory=dict)
    """Some entries of each weight's gradient, scaled so that their squares add up to an estimate for all of them."""
    row_variance: dict[int, Tensor] = field(default_factory=dict)
    sample_norms: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))


class Probe:
    """An exact pass opens a batch, and the sampled passes after it belong to that batch."""

    def __init__(self, sampler: Sampler, entry_ratio: float) -> None:
        self.sampler, self.entry_ratio = sampler, entry_ratio
        self.passes: list[Pass] = []
        # A leaf that every measuring node depends on: its gradient runs them all and reaches no parameter.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._positions: dict[int, Tensor] = {}
        self._open = False
        self._precise = torch.float32
        """The widest float of the gradients' device, once one has arrived."""

    def end_pass(self) -> None:
        self._open = False

    def record_block(self, block: int, sample_norms: Tensor) -> None:
        self._precise = widest_float(sample_norms.device)
        self._current(sampled=False).sample_norms[block].append(sample_norms)

    def record_layer(self, layer: int, weight_grad: Tensor, row_variance: Tensor | None) -> None:
        """An exact pass has no `row_variance`."""
        current, size = self._current(sampled=row_variance is not None), weight_grad.numel()
        if layer not in self._positions:
            self._precise = widest_float(weight_grad.device)
            count = math.ceil(self.entry_ratio * size)
            within = torch.rand(count, dtype=self._precise, generator=self.sampler.generator, device="cpu")
            one_per_stretch = (torch.arange(count, device="cpu") + within) * (size / count)
            self._positions[layer] = one_per_stretch.long().clamp(max=size - 1).to(weight_grad.device)
        entries = weight_grad.take(self._positions[layer]).to(self._precise)
        current.entries[layer] = current.entries.get(layer, 0) + entries * math.sqrt(size / len(entries))
        if row_variance is not None:
            current.row_variance[layer] = current.row_variance.get(layer, 0) + row_variance

    def variances(self, layers: int) -> Tensor:
        """Rows for `sgd_var`, `act_var`, `w_var` and whether the layer had a gradient; a column for each layer."""
        exact = [each for each in self.passes if not each.sampled]
        if len(exact) < 2 or len(exact) == len(self.passes) or self.passes[0].sampled:
            raise RuntimeError(
                "a probe needs at least two batches with cal_var = True, each with an exact backward pass "
                f"(sample = False) and then sampled ones; it saw {len(exact)} exact and "
                f"{len(self.passes) - len(exact)} sampled passes"
            )
        table = torch.zeros(4, layers, dtype=self._precise, device="cpu")
        for layer, positions in self._positions.items():
            idle = torch.zeros_like(positions, dtype=self._precise)  # An expert that no token chose.
            errors, row_variances = [], []
            for each in self.passes:
                if not each.sampled:
                    truth = each.entries.get(layer, idle)
                    continue
                errors.append((each.entries.get(layer, idle) - truth).square().sum())
                row_variances.append(each.row_variance.get(layer, idle[0]))
            between = torch.stack([each.entries.get(layer, idle) for each in exact]).var(dim=0).sum()
            table[:3, layer] = torch.stack([between, torch.stack(errors).mean(), torch.stack(row_variances).mean()])
            table[3, layer] = 1
        return table

    def shares(self, blocks: int, s: float) -> Tensor:
        """Rows for the sum and the count, over batches, of the least share of samples that holds `s` of the norms."""
        table = torch.zeros(2, blocks, dtype=self._precise, device="cpu")
        for each in self.passes:
            for block, calls in each.sample_norms.items():
                for norms in calls:
                    held = norms.to("cpu", self._precise).sort(descending=True).values.cumsum(0)
                    if held[-1] > 0:
                        table[0, block] += (int((held < s * held[-1]).sum()) + 1) / len(held)
                        table[1, block] += 1
        return table

    def _current(self, sampled: bool) -> Pass:
        if not self._open or self.passes[-1].sampled != sampled:
            self.passes.append(Pass(sampled))
            self._open = True
        return self.passes[-1]
