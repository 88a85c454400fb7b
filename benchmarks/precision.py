"""Validation accuracy and training time of `sprint` on CIFAR-10, in float32 and in bfloat16."""

import json
import statistics

from benchmarks.rig import CIFAR, check_targets, scratch_site
from benchmarks.workloads import Workloads

EPOCHS = 1.1
SEEDS = range(3)
MAX_LOSS = 0.005


def main():
    results = {"fp32": [], "bf16": []}
    with scratch_site() as site:
        work = Workloads(site)
        staged = work.train(CIFAR, "--recipe", "sprint", "--epochs", 0.01)
        for seed in SEEDS:
            for precision, runs in results.items():
                changes = {"epochs": EPOCHS, "seed": seed, "precision": precision}
                job = work.copy_job(staged, "sprint", log_every=50, **changes)
                work.run_job(job, ranks=1)
                result = json.loads((job / "result.json").read_text())
                runs.append(result["validation"]["accuracy"])
                seconds = result["train_seconds"]
                print(f"seed {seed}, {precision}: {runs[-1]:.2%} in {seconds:.1f} s", flush=True)
    full, half = map(statistics.mean, results.values())
    check_targets((f"{full:.2%} in fp32, {half:.2%} in bf16", half >= full - MAX_LOSS))


if __name__ == "__main__":
    main()
