"""Refusing a step inside a CUDA graph."""

import torch


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "altopt cannot step during CUDA graph capture: every replay would repeat this step's count, rate and "
            "random bits. Capture the forward and backward passes alone, and step outside the graph"
        )
