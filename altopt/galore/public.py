"""The GaLore optimizers, with the arguments of the research code."""

from typing import Any

from torch.optim.optimizer import ParamsT

from altopt.galore.optimizer import GaLore
from altopt.optim.adamw import STORAGE_DEFAULTS
from altopt.optim.options import check_choice, check_unset


class AdamW8bit(GaLore):
    """AdamW with 8-bit moments. A group with a `rank` is projected (GaLore; Zhao et al., 2024, arXiv 2403.03507).

    >>> import altopt, torch
    >>> model = torch.nn.TransformerEncoderLayer(64, 4, 256)
    >>> optimizer = altopt.AdamW8bit(altopt.galore_param_groups(model, rank=16, scale=1), lr=1e-3)
    >>> model(torch.randn(8, 2, 64)).square().mean().backward()
    >>> optimizer.step()

    Args:
        amsgrad: Must be False.
        optim_bits: 8 or 32. As in bitsandbytes, only that of `args` sets the width; so does a group's `state_bits`.
        args: An object whose attributes override the arguments from `amsgrad` to `is_paged` of the same names.
        min_8bit_size: Moments of fewer values stay fp32.
        percentile_clipping: Below 100, scales a (projected) gradient down to this percentile of its last 100 norms.
        block_wise: Must be True.
        is_paged: Keeps a GPU parameter's moments in pinned host memory.
        stochastic_rounding: Rounds bf16 and fp16 weights so that small updates add up.
        backend: "auto", "triton", "cuda", "cpp" or "reference".
        torch_keywords: `maximize`; the hints `foreach` and `fused`. `capturable` and `differentiable` must be False.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: object = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        *,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **torch_keywords: Any,
    ) -> None:
        if isinstance(args, dict):
            raise TypeError("args is read by its attributes; pass types.SimpleNamespace(**args), not a dict")
        for key, given in {"amsgrad": amsgrad, "max_unorm": 0.0, "skip_zeros": False}.items():
            check_unset(key, getattr(args, key, given))
        if not getattr(args, "block_wise", block_wise):
            raise ValueError("block_wise=False is not offered")
        check_choice("optim_bits", getattr(args, "optim_bits", optim_bits), (8, 32))
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "correct_bias": True}
        storage = {"min_8bit_size": min_8bit_size, "percentile_clipping": percentile_clipping, "is_paged": is_paged}
        storage = {"state_bits": getattr(args, "optim_bits", 8)} | {
            key: getattr(args, key, value) for key, value in storage.items()
        }
        defaults = adam | storage | {"stochastic_rounding": stochastic_rounding}
        super().__init__(params, defaults, backend, **torch_keywords)


class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with `is_paged=True`, under bitsandbytes' name. It takes all the other arguments."""

    def __init__(self, params: ParamsT, *arguments: Any, **keywords: Any) -> None:
        if not keywords.setdefault("is_paged", True):
            raise ValueError("PagedAdamW8bit is always paged; use AdamW8bit for is_paged=False")
        super().__init__(params, *arguments, **keywords)


GaLoreAdamW8bit = AdamW8bit


class GaLoreAdamW(GaLore):
    """GaLore with fp32 moments, and galore-torch's form of the update: `eps` is added before the bias correction.

    `no_deprecation_warning` is there for scripts that pass it; there is no such warning to silence.
    """

    _torch_eps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
        *,
        stochastic_rounding: bool = True,
        backend: str = "auto",
        **torch_keywords: Any,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "correct_bias": correct_bias}
        defaults = adam | STORAGE_DEFAULTS | {"stochastic_rounding": stochastic_rounding}
        super().__init__(params, defaults, backend, **torch_keywords)
