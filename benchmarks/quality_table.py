"""The table, the plot and the targets of the quality benchmark."""

from statistics import mean

import numpy as np
from matplotlib.figure import Figure

COLUMNS = {
    "accuracy": ("Accuracy", "{:.1%}"),
    "macro_f1": ("Macro-F1", "{:.2f}"),
    "calibration_error": ("ECE", "{:.3f}"),
    "accepted_share": ("Accepted", "{:.0%}"),
    "accepted_accuracy": ("Of those, right", "{:.1%}"),
    "own_unknown": ("Unknown: own", "{:.1%}"),
    "other_unknown": ("Unknown: other", "{:.0%}"),
    "seconds": ("Seconds", "{:.0f}"),
    "cpu_seconds": ("CPU seconds", "{:.0f}"),
}


def markdown(results):
    lines = [["", "Set", *(title for title, _ in COLUMNS.values())], ["---"] * (2 + len(COLUMNS))]
    for contender, rows in results.items():
        for name, row in rows.items():
            cells = [
                "" if row.get(key) is None else template.format(row[key])
                for key, (_, template) in COLUMNS.items()
            ]
            lines.append([contender, name, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results, sets, path):
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(results)
    for number, (contender, rows) in enumerate(results.items()):
        errors = [100 * (1 - rows[name]["accuracy"]) if name in rows else np.nan for name in sets]
        bars = axes.bar(np.arange(len(sets)) + number * width, errors, width, label=contender)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set_xticks(np.arange(len(sets)) + 0.4 - width / 2, sets)
    axes.set_ylabel("Test errors, % (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    figure.savefig(path, dpi=110)


def targets(results, sets, multi_label_set):
    """The checks for which all figures were measured."""

    def column(contender, key):
        rows = results.get(contender, {})
        return [rows[name][key] for name in sets] if set(sets) <= set(rows) else []

    checks = []
    accuracy = column("pixkiln", "accuracy")
    if accuracy:
        accepted_accuracy = [value for value in column("pixkiln", "accepted_accuracy") if value]
        checks += [
            at_least("mean accuracy", mean(accuracy), 0.895),
            at_least("mean macro-F1", mean(column("pixkiln", "macro_f1")), 0.81),
            at_most("mean ECE", mean(column("pixkiln", "calibration_error")), 0.04),
            at_least("lowest accuracy of the accepted", min(accepted_accuracy, default=0), 0.93),
            at_least("mean share accepted", mean(column("pixkiln", "accepted_share")), 0.6),
            at_least("unknown of other sets", min(column("pixkiln", "other_unknown")), 0.95),
            at_most("unknown of the own set", max(column("pixkiln", "own_unknown")), 0.03),
        ]
    if multi_label_set in results.get("pixkiln", {}):
        macro_f1 = results["pixkiln"][multi_label_set]["macro_f1"]
        checks.append(at_least("multi-label macro-F1", macro_f1, 0.81))
    if column("compact", "accuracy"):
        compact = mean(column("compact", "accuracy"))
        checks.append(at_least("mean accuracy of compact", compact, 0.86))
    if column("pixkiln-30", "accuracy"):
        limited = mean(column("pixkiln-30", "accuracy"))
        checks.append(at_least("mean accuracy in 30 minutes", limited, 0.91))

    for name, ours in results.get("pixkiln", {}).items():
        others = {key: rows[name] for key, rows in results.items() if name in rows}
        for peer in sorted(others.keys() & {"fastai", "timm"}):
            lead = ours["accuracy"] - others[peer]["accuracy"]
            checks.append(at_least(f"{name}: lead over {peer}", lead, 0.001))
        if "release" in others:
            ratio = ours["cpu_seconds"] / others["release"]["cpu_seconds"]
            checks.append(at_most(f"{name}: CPU time against the release", ratio, 1))
        if "pixkiln-30" in others:
            gain = others["pixkiln-30"]["accuracy"] - ours["accuracy"]
            checks.append(at_least(f"{name}: gain from 30 minutes", gain, 0))
            checks.append(at_most(f"{name}: minutes", others["pixkiln-30"]["seconds"] / 60, 33))
    return checks


def at_least(title, value, target):
    return f"{title}: {value:.4g} (at least {target})", value >= target


def at_most(title, value, target):
    return f"{title}: {value:.4g} (at most {target})", value <= target
