"""The quality benchmark's table, bars and plot. `results` holds, for each contestant, a record for each seed."""

from statistics import fmean, stdev

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.quality_runs import ADAMW, DIVISORS, MUON, PEERS, PLAIN, RESIDUAL, UNLIMITED, Contestant

_COLORS = {ADAMW.method: "black", PEERS[0]: "C1", PEERS[1]: "C2", PLAIN: "C0", RESIDUAL: "C3", UNLIMITED: "C4"}
_MARKERS = {None: "*", 8: "o", 4: "s"}


def _mean(records, key="loss"):
    return fmean(record[key] for record in records)


def table(results):
    lines = [
        "| optimizer | rank | state | best rate | held-out loss | state, MB | training, s | of which optimizer, s |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for contestant, records in results.items():
        losses = [record["loss"] for record in records]
        spread = f" ± {(max(losses) - min(losses)) / 2:.3f}" if len(losses) > 1 else ""
        cells = (
            contestant.method,
            f"width/{contestant.divisor}" if contestant.divisor else "full",
            "fp32" if contestant.bits == 32 else f"{contestant.bits}-bit",
            f"{records[0]['rate']:g}",
            f"{fmean(losses):.3f}{spread}",
            f"{_mean(records, 'state_bytes') / 1e6:.2f}",
            f"{_mean(records, 'seconds'):.1f}",
            f"{_mean(records, 'optimizer_seconds'):.2f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def bars(results):
    loss = {contestant: _mean(records) for contestant, records in results.items()}
    lines = []
    for each, value in loss.items():
        if each.method in (RESIDUAL, UNLIMITED) and each.bits == 32:
            plain = loss[Contestant(PLAIN, each.divisor)]
            gap = plain - loss[ADAMW]
            share = f"closes {min(1, (plain - value) / gap):.0%} of" if gap > 0 else "has nothing to close in"
            lines.append(f"At width/{each.divisor}, '{each.method}' {share} plain GaLore's gap of {gap:.3f}.")
    worst = max(abs(value / loss[each._replace(bits=32)] - 1) for each, value in loss.items() if each.bits == 8)
    return "\n".join([*lines, f"8-bit state is within {worst:.2%} of fp32 state's loss (bar: 0.5%)."])


def muon_bars(results):
    adamw, (full, eight, four) = (
        _mean(results[ADAMW]),
        (_mean(results[Contestant(MUON, bits=bits)]) for bits in (32, 8, 4)),
    )
    return (
        f"4-bit Muon's loss is {1 - four / adamw:.2%} below AdamW's (bar: 2%).\n"
        f"8-bit Muon's is within {abs(eight / full - 1):.2%} of fp32 Muon's (bar: 0.5%)."
    )


def residual_table(losses_by_gap):
    """The share's standard error is that of a ratio of means, with the three losses of a seed taken together."""
    lines = [
        "| refresh every | AdamW | plain GaLore | with the residual | share of the gap closed (bar: 50%) |",
        "|---|---|---|---|---|",
    ]
    for steps, losses in losses_by_gap.items():
        gaps = [plain - adamw for adamw, plain, _ in zip(*losses, strict=True)]
        gains = [plain - residual for _, plain, residual in zip(*losses, strict=True)]
        share = fmean(gains) / fmean(gaps)
        error = (
            stdev(gain - share * gap for gain, gap in zip(gains, gaps, strict=True)) / len(gaps) ** 0.5 / fmean(gaps)
        )
        means = " | ".join(f"{fmean(each):.3f}" for each in losses)
        lines.append(f"| {steps} steps | {means} | {share:.0%} ± {abs(error):.0%} |")
    return "\n".join(lines)


def save_plot(results, path):
    """Only the optimizer's time is drawn: the rest of a step is the same work for all."""
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    memory, time = figure.subplots(1, 2, sharey=True)
    for contestant, records in results.items():
        losses, color = [record["loss"] for record in records], _COLORS[contestant.method]
        style = _style(color, _MARKERS[contestant.divisor], filled=contestant.bits == 32)
        milliseconds = 1e3 * _mean(records, "optimizer_seconds") / records[0]["steps"]
        for axes, x in ((memory, _mean(records, "state_bytes") / 1e6), (time, milliseconds)):
            axes.plot([x, x], [min(losses), max(losses)], color=color, linewidth=1, alpha=0.5)
            axes.plot(x, fmean(losses), **style)
    for axes in (memory, time):
        axes.axhline(_mean(results[ADAMW]), color="black", linewidth=0.8, linestyle=":")
        axes.set_xlim(0, 1.02 * axes.get_xlim()[1])
        axes.grid(alpha=0.3)
    memory.set(xlabel="optimizer state (MB)", ylabel="held-out loss")
    time.set(xlabel="optimizer time per step, refreshes included (ms)")
    keys = {name: _style(color, "*" if name == ADAMW.method else "o") for name, color in _COLORS.items()}
    keys |= {f"rank = width/{divisor}": _style("gray", _MARKERS[divisor]) for divisor in DIVISORS}
    keys["8-bit state"] = _style("gray", "o", filled=False)
    handles = [Line2D([], [], label=label, **style) for label, style in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def _style(color, marker, filled=True):
    face, size = color if filled else "white", 12 if marker == "*" else 7
    return {"color": color, "marker": marker, "markerfacecolor": face, "markersize": size, "linestyle": ""}
