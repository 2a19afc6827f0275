"""The tables and the plot. Asking a sweep for a result that it lacks runs it."""

import math
from statistics import mean

from benchmarks.proof.runs import ROWS


def rows_for(sweep, chosen):
    """Rounded weights are compared on the sagas alone."""
    return [row for row in chosen if sweep.task.title == "Sagas" or not ROWS[row].saved]


def table(sweep, chosen):
    """A row of altopt's whose best rate is not AdamW's also gets a line at AdamW's, which a user would give it."""
    task, rows, columns = sweep.task, rows_for(sweep, chosen), {"loss": _with_spread("loss", 1, 3)}
    if any(ROWS[row].saved for row in rows):
        columns["on rounded weights"] = _mean("loss_as_trained", 1, 3)
    if task.is_matched_exactly:
        columns["exact match, %"] = _with_spread("exact", 100, 1)
    if "shakespeare" in task.held_out:
        columns["loss on Shakespeare"] = _mean("shakespeare", 1, 2)
    columns |= {"time, s": _mean("seconds", 1, 0), "peak, MB": _mean("peak_bytes", 1e-6, 0)}
    columns["state, MB"] = _mean("state_bytes", 1e-6, 1)
    lines = [[task.title, "rate", *columns], ["---"] * (2 + len(columns))]
    for row in rows:
        rates = [sweep.best_rate(row), *[sweep.best_rate("adamw")] * (row == "galore_muon")]
        for rate in dict.fromkeys(rates):
            results = sweep.tested(row, rate)
            lines.append([ROWS[row].title, f"{rate:g}", *(cell(results) for cell in columns.values())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _mean(key, unit, digits):
    def cell(results):
        return f"{unit * mean(each[key] for each in results):,.{digits}f}" if key in results[0] else ""

    return cell


def _with_spread(key, unit, digits):
    def cell(results):
        values = [unit * each[key] for each in results]
        return f"{mean(values):.{digits}f} ± {(max(values) - min(values)) / 2:.{digits}f}"

    return cell


def plot(sweeps, chosen, path):
    from matplotlib.figure import Figure

    figure = Figure((4.2 * len(sweeps), 3.6), layout="constrained")
    for axes, sweep in zip(figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps, strict=True):
        rows = [row for row in rows_for(sweep, chosen) if not ROWS[row].rate_of]
        for row in rows:
            points = [(each["rate"], each["loss"]) for each in sweep.tried(row) if math.isfinite(each["loss"])]
            axes.plot(*zip(*points, strict=True), "o--" if ROWS[row].has_adapters else "o-", label=ROWS[row].title)
        axes.set(title=sweep.task.title, xscale="log", xlabel="peak rate", ylabel="loss on dev")
        rates = sorted({each["rate"] for row in rows for each in sweep.tried(row)})
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(rows), frameon=False)
    figure.savefig(path, dpi=80)
