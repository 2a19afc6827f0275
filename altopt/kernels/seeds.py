"""Seeds for what is drawn outside the kernels, keyed as their random bits are."""

from altopt.kernels.reference.random import REFRESH, mix_bits, stream_key


def refresh_seed(position: int, step: int, expert: int) -> int:
    return mix_bits(stream_key(position, step, REFRESH) ^ expert)
