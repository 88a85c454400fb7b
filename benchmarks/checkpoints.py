"""The fraction of training time that checkpoints take at the defaults, as the ranks time it."""

from benchmarks.rig import ANTS_BEES, CIFAR, check_targets, scratch_site

JOBS = {
    "sprint on CIFAR-10": ("--dataset", CIFAR, "--epochs", 16),
    "ResNet-18 with AdamW": ("--dataset", ANTS_BEES, "--recipe", "finetune", "--epochs", 8),
}
MAX_FRACTION = 0.02


def main():
    checks = []
    with scratch_site() as site:
        for title, flags in JOBS.items():
            run = site.json("train", *flags)
            events = site.events(run["job_id"], "checkpoint")
            save_seconds = [event["seconds"] for event in events]
            fraction = sum(save_seconds) / run["train_seconds"]
            text = (
                f"{title} ({run['accuracy']:.2%}): {len(save_seconds)} checkpoint(s) "
                f"in {sum(save_seconds):.2f} of {run['train_seconds']:.0f} s, "
                f"{fraction:.2%} ({MAX_FRACTION:.0%})"
            )
            passed = len(save_seconds) > 0 and fraction < MAX_FRACTION
            checks.append((text, passed))
    check_targets(*checks)


if __name__ == "__main__":
    main()
