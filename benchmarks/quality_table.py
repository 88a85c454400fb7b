"""The results file, the table, the plot and the targets of the quality benchmark."""

import json
from statistics import mean

import numpy as np
from matplotlib.figure import Figure

PHOTO_SUITE = ("trash", "clothing", "coffee", "solar")
HARD_SUITE = ("blood", "boards", "grocery")
MULTI_LABEL_SET = "leaves"
PEERS = ("autogluon", "timm")
RESULTS_FILE = "results.jsonl"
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
    "method": ("Method", "{}"),
}


def append(folder, row):
    line = json.dumps(row)
    print(line, flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / RESULTS_FILE).open("a") as file:
        file.write(line + "\n")


def read(folder):
    """The latest row, by system and set."""
    path = folder / RESULTS_FILE
    results = {}
    for row in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        results.setdefault(row["system"], {})[row["set"]] = row
    return results


def markdown(results):
    lines = [["", "Set", *(title for title, _ in COLUMNS.values())], ["---"] * (2 + len(COLUMNS))]
    for name in (*PHOTO_SUITE, *HARD_SUITE, MULTI_LABEL_SET):
        for row in (rows[name] for rows in results.values() if name in rows):
            cells = [
                "" if row.get(key) is None else template.format(row[key])
                for key, (_, template) in COLUMNS.items()
            ]
            lines.append([row["system"], name, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results, path):
    sets = (*PHOTO_SUITE, *HARD_SUITE)
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(results)
    for number, (system, rows) in enumerate(results.items()):
        errors = [100 * (1 - rows[name]["accuracy"]) if name in rows else np.nan for name in sets]
        bars = axes.bar(np.arange(len(sets)) + number * width, errors, width, label=system)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set_xticks(np.arange(len(sets)) + 0.4 - width / 2, sets)
    axes.set_ylabel("Test errors, % (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=5, loc="lower left", bbox_to_anchor=(0, 1))
    figure.savefig(path, dpi=110)


def targets(results):
    """The checks for which all figures were measured."""
    checks = []

    def check(bound, summary, system, sets, key, target):
        rows = results.get(system, {})
        if all(key in rows.get(name, {}) for name in sets):
            # Where nothing is accepted, there is no accuracy of the accepted.
            values = [rows[name][key] for name in sets if rows[name][key] is not None]
            title = f"{system} on {', '.join(sets)}: {summary.__name__} {key}"
            checks.append(bound(title, summary(values or [0]), target))

    both_suites = (*PHOTO_SUITE, *HARD_SUITE)
    check(at_least, mean, "pixkiln", PHOTO_SUITE, "accuracy", 0.9)
    check(at_least, mean, "pixkiln", PHOTO_SUITE, "macro_f1", 0.81)
    check(at_most, mean, "pixkiln", PHOTO_SUITE, "calibration_error", 0.04)
    check(at_least, mean, "pixkiln", PHOTO_SUITE, "accepted_share", 0.6)
    check(at_least, min, "pixkiln", PHOTO_SUITE, "other_unknown", 0.95)
    check(at_most, max, "pixkiln", PHOTO_SUITE, "own_unknown", 0.03)
    check(at_least, mean, "pixkiln", HARD_SUITE, "accuracy", 0.79)
    # What a plain ResNet-18 reaches: fine-tuned on blood, and with a head on its maps on boards.
    check(at_least, min, "pixkiln", ["blood"], "accuracy", 0.75)
    check(at_least, min, "pixkiln", ["boards"], "accuracy", 0.82)
    check(at_least, min, "pixkiln", both_suites, "accepted_accuracy", 0.93)
    check(at_most, max, "pixkiln", both_suites, "cpu_seconds", 600)
    check(at_least, min, "pixkiln", [MULTI_LABEL_SET], "macro_f1", 0.81)
    check(at_least, mean, "compact", PHOTO_SUITE, "accuracy", 0.88)
    check(at_least, mean, "pixkiln-30", PHOTO_SUITE, "accuracy", 0.925)
    check(at_least, mean, "pixkiln-30", HARD_SUITE, "accuracy", 0.83)
    for name in results.get("pixkiln-30", {}):
        check(at_most, max, "pixkiln-30", [name], "seconds", 30 * 60)

    ours = results.get("pixkiln", {})
    for peer in PEERS:
        theirs = results.get(peer, {})
        if set(both_suites) <= ours.keys() & theirs.keys():
            wins = sum(ours[name]["accuracy"] > theirs[name]["accuracy"] for name in both_suites)
            checks.append(at_least(f"sets on which pixkiln is ahead of {peer}", wins, 6))
    return checks


def at_least(title, value, target):
    return f"{title}: {value:.4g} (at least {target})", value >= target


def at_most(title, value, target):
    return f"{title}: {value:.4g} (at most {target})", value <= target
