"""GaLore (Zhao et al., 2024, arXiv 2403.03507): AdamW on a low-rank projection of each weight's gradient."""

from altopt.galore.groups import galore_param_groups
from altopt.galore.public import AdamW8bit, GaLoreAdamW, GaLoreAdamW8bit, PagedAdamW8bit
from altopt.low_rank.report import MemoryReport

__all__ = ["AdamW8bit", "GaLoreAdamW", "GaLoreAdamW8bit", "MemoryReport", "PagedAdamW8bit", "galore_param_groups"]
