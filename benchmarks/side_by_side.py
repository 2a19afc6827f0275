"""Timing several callables in turn within one benchmark, so that a busy machine slows them all alike.

def test_step(side_by_side):
    side_by_side.time({"altopt": ours.step, "torch": theirs.step})
    side_by_side.bar("time / torch", side_by_side.ratio("altopt", "torch"), at_most=1.5)
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

_MOST_ROUNDS = 200


class SideBySide:
    """One benchmark's figures. They go to pytest-benchmark's `extra_info`, and so into `--benchmark-json`."""

    def __init__(self, benchmark, toy: bool) -> None:
        self._benchmark = benchmark
        self._toy = toy
        self.info = benchmark.extra_info
        self.info.update(toy=toy, seconds={}, ratios={}, figures={}, bars={})

    def time(
        self,
        contenders: Mapping[str, Callable[[], object]],
        *,
        seconds: float = 1.0,
        least_rounds: int = 3,
        warmup: int = 1,
        device: torch.device | None = None,
    ) -> dict[str, float]:
        """The median seconds of each contender. The first is ours, and each ratio is its time over another's.

        Each runs `warmup` times untimed, then for about `seconds` in all, but at least `least_rounds` times. Slow ones
        sit out rounds, evenly. On a CUDA `device`, each call is timed until the device has finished it.
        """
        calls = {name: _finished(call, device) for name, call in contenders.items()}
        costs = {name: [_seconds(call) for _ in range(warmup)] for name, call in calls.items()}
        turns = {name: self._turns(costs[name], seconds, least_rounds) for name in calls}
        ours, *others = calls
        rounds = turns[ours]
        samples: dict[str, list[float]] = {name: [] for name in calls}

        def run_others() -> None:
            share = (len(samples[ours]) + 1) / rounds
            for name in others:
                if len(samples[name]) < math.ceil(share * turns[name]):
                    samples[name].append(_seconds(calls[name]))

        self._benchmark.pedantic(lambda: samples[ours].append(_seconds(calls[ours])), setup=run_others, rounds=rounds)
        medians = {name: statistics.median(times) for name, times in samples.items()}
        self.info["seconds"] = medians
        self.info["rounds"] = {name: len(times) for name, times in samples.items()}
        self.info["ratios"] = {f"{ours} / {name}": medians[ours] / medians[name] for name in others}
        self.info["device"] = torch.cuda.get_device_name(device) if device and device.type == "cuda" else "cpu"
        self.info["threads"] = torch.get_num_threads()
        return medians

    def ratio(self, name: str, *baselines: str) -> float:
        """The time of `name` over that of the fastest of `baselines`."""
        return self.info["seconds"][name] / min(self.info["seconds"][baseline] for baseline in baselines)

    def figure(self, name: str, value: float) -> None:
        """Record something other than a time, such as bytes or a rate."""
        self.info["figures"][name] = value

    def bar(self, name: str, value: float, *, at_most: float = math.inf, at_least: float = -math.inf) -> None:
        """Record a figure beside its target. A miss is reported, and fails nothing: timings are not tests."""
        limits = {"at most": at_most, "at least": at_least}
        target = ", ".join(f"{words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit))
        if not target:
            raise ValueError("a bar needs at_most or at_least")
        self.info["bars"][name] = {"value": value, "target": target, "met": at_least <= value <= at_most}

    def properties(self) -> dict[str, object]:
        """Every time, figure and bar under one label each, as `make gpu-check` reports them."""
        times = {f"ms: {name}": 1e3 * seconds for name, seconds in self.info["seconds"].items()}
        return times | self.info["figures"] | self.info["bars"]

    def report(self) -> list[str]:
        """The lines of the closing table."""
        times = self.info["seconds"]
        ours = next(iter(times.values()), math.nan)
        lines = [
            f"{name:<44}{1e3 * seconds:>12.3f} ms" + (f"   first / this = {ours / seconds:.3g}" if index else "")
            for index, (name, seconds) in enumerate(times.items())
        ]
        lines += [f"{name:<44}{value:>12.5g}" for name, value in self.info["figures"].items()]
        for name, bar in self.info["bars"].items():
            verdict = "toy size" if self._toy else "met" if bar["met"] else "MISSED"
            lines.append(f"{name:<44}{bar['value']:>12.5g}      bar: {bar['target']}: {verdict}")
        return lines

    def _turns(self, costs: list[float], seconds: float, least_rounds: int) -> int:
        if self._toy:
            return 1
        return max(least_rounds, min(_MOST_ROUNDS, int(seconds / costs[-1]))) if costs else least_rounds


def _finished(call: Callable[[], object], device: torch.device | None) -> Callable[[], object]:
    if device is None or device.type != "cuda":
        return call
    torch.cuda.synchronize(device)
    return lambda: (call(), torch.cuda.synchronize(device))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
