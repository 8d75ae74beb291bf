"""The tables and the plot of `benchmarks.learning`."""

from collections import defaultdict
from statistics import fmean, stdev
from typing import Any

Run = dict[str, Any]
SETTING = ("model", "task", "steps")


def grouped(runs: list[Run], *keys: str) -> dict[tuple[Any, ...], list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[key] for key in keys)].append(run)
    return dict(sorted(groups.items()))


def at_best_rate(runs: list[Run]) -> list[Run]:
    """By the first seed's validation loss, since only the best rate may have been run with more."""
    first_seed = min(run["seed"] for run in runs)
    best = min((run for run in runs if run["seed"] == first_seed), key=lambda run: run["validation"])
    return [run for run in runs if run["rate"] == best["rate"]]


def summary(runs: list[Run], key: str, form: str) -> str:
    """The mean, and the sample standard deviation if there are several seeds."""
    values = [run[key] for run in runs if run[key] is not None]
    spread = [stdev(values)] if len(values) > 1 else []
    return " ± ".join(format(value, form) for value in [fmean(values), *spread]) if values else ""


def print_tables(runs: list[Run]) -> None:
    for (model,), of_model in grouped(runs, "model").items():
        print(f"\n{model}\n")
        columns = ["Task", "Steps", "Method", "Parameters", "Best rate", "Seeds", "Test loss", "Exact match"]
        columns += ["Forgetting", "Loss at 2e-4", "Seconds"]
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for (task, steps, method), group in grouped(of_model, "task", "steps", "method").items():
            best, at_loras_usual_rate = at_best_rate(group), [run for run in group if run["rate"] == 2e-4]
            cells = [task, steps, method, f"{best[0]['parameters']:,}", f"{best[0]['rate']:g}", len(best)]
            cells += [summary(best, *each) for each in (("test", ".3f"), ("exact_match", ".1%"), ("forgetting", ".3f"))]
            cells += [summary(at_loras_usual_rate, "test", ".3f"), f"{fmean(run['seconds'] for run in group):.0f}"]
            print(f"| {' | '.join(map(str, cells))} |")


def draw_losses(runs: list[Run], path: str) -> None:
    from matplotlib.figure import Figure

    settings, methods = grouped(runs, *SETTING), sorted({run["method"] for run in runs})
    settings = {setting: group for setting, group in settings.items() if len(grouped(group, "rate")) > 1} or settings
    columns = min(len(settings), 3)
    rows = -(-len(settings) // columns)
    figure = Figure(figsize=(3.4 * columns, 2.9 * rows), layout="constrained")
    for number, ((model, task, steps), of_setting) in enumerate(settings.items(), 1):
        panel = figure.add_subplot(rows, columns, number, xscale="log", xlabel="learning rate")
        panel.set_title(f"{task}, {steps} steps\n{model.rpartition('/')[2]}", fontsize=10)
        for (method,), group in grouped(of_setting, "method").items():
            losses = {rate: fmean(run["test"] for run in each) for (rate,), each in grouped(group, "rate").items()}
            panel.plot(list(losses), list(losses.values()), "o-", label=method, color=f"C{methods.index(method)}")
        rates = sorted({run["rate"] for run in of_setting})
        panel.set_xticks(rates, [f"{rate:.0e}".replace("e-0", "e-") for rate in rates], rotation=90)
        panel.minorticks_off()
        panel.legend(frameon=False)
    figure.supylabel("test loss")
    figure.savefig(path, dpi=110)
