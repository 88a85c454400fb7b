"""`--recipe tutorial` in full, against the same recipe in a plain script: 71.3%, loss 0.90."""

import statistics

from benchmarks.rig import CIFAR, conclude, scratch_site

STEPS_PER_EPOCH = 49

if __name__ == "__main__":
    with scratch_site() as site:
        run = site.json("train", "--dataset", CIFAR, "--recipe", "tutorial", "--log-every", 1)
        losses = [point["values"]["train_loss"] for point in site.events(run["job_id"], "metrics")]
    first, last = map(statistics.mean, (losses[:STEPS_PER_EPOCH], losses[-STEPS_PER_EPOCH:]))
    print(f"trained in {run['train_seconds']:.0f} s")
    conclude(
        (
            f"accuracy {run['accuracy']:.2%} (71.3% within 1.5)",
            abs(run["accuracy"] - 0.713) <= 0.015,
        ),
        (f"first epoch's loss {first:.2f} (1.97 within 0.1)", abs(first - 1.97) <= 0.1),
        (f"last epoch's loss {last:.2f} (0.90 within 0.1)", abs(last - 0.90) <= 0.1),
    )
