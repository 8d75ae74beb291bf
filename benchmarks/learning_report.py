"""The table and the plot of `benchmarks.learning`."""

import math
from collections import defaultdict
from statistics import fmean, pstdev
from typing import Any

Run = dict[str, Any]
SMOOTHING_STEPS = 10
PANELS_IN_A_ROW = 3


def by_method_and_rate(runs: list[Run]) -> dict[tuple[str, float], list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run["method"], run["rate"]].append(run)
    return dict(sorted(groups.items()))


def print_table(runs: list[Run]) -> None:
    print("| method | parameters | rate | seeds | validation loss | test loss |\n|---|---|---|---|---|---|")
    for (method, rate), group in by_method_and_rate(runs).items():
        tests = [run["test"] for run in group]
        validation = fmean(run["validation"] for run in group)
        losses = f"{validation:.3f} | {fmean(tests):.3f} ± {pstdev(tests):.3f}"
        print(f"| {method} | {group[0]['parameters']:,} | {rate:g} | {len(group)} | {losses} |")


def draw_curves(runs: list[Run], path: str) -> None:
    from matplotlib.figure import Figure

    rates = sorted({run["rate"] for run in runs})
    methods = sorted({run["method"] for run in runs})
    columns = min(len(rates), PANELS_IN_A_ROW)
    rows = math.ceil(len(rates) / columns)
    figure = Figure(figsize=(3 * columns, 2.6 * rows), layout="constrained")
    panels: dict[float, Any] = {}
    for number, rate in enumerate(rates, 1):
        panels[rate] = figure.add_subplot(rows, columns, number, sharey=panels.get(rates[0]))
    for (method, rate), group in by_method_and_rate(runs).items():
        losses = [fmean(step) for step in zip(*(run["curve"] for run in group), strict=True)]
        steps = range(1, len(losses) + 1)
        smooth = [fmean(losses[max(0, step - SMOOTHING_STEPS) : step]) for step in steps]
        panels[rate].plot(steps, smooth, label=method, color=f"C{methods.index(method)}")
        panels[rate].set(title=f"lr {rate:g}", xlabel="step")
        panels[rate].legend(frameon=False)
    figure.supylabel(f"training loss, mean of {SMOOTHING_STEPS} steps")
    figure.savefig(path, dpi=110)
