"""The share of training time that checkpoints take at the defaults, from the ranks' own clock."""

from benchmarks.rig import ANTS_BEES, CIFAR, conclude, scratch_site

JOBS = {
    "sprint on CIFAR-10": ("--dataset", CIFAR, "--epochs", 16),
    "ResNet-18 with AdamW": ("--dataset", ANTS_BEES, "--recipe", "finetune", "--epochs", 8),
}

if __name__ == "__main__":
    checks = []
    with scratch_site() as site:
        for title, flags in JOBS.items():
            run = site.json("train", *flags)
            saves = [event["seconds"] for event in site.events(run["job_id"], "checkpoint")]
            share = sum(saves) / run["train_seconds"]
            text = (
                f"{title} ({run['accuracy']:.2%}): {len(saves)} checkpoint(s) in {sum(saves):.2f} "
                f"of {run['train_seconds']:.0f} s, {share:.2%} (2%)"
            )
            checks.append((text, bool(saves) and share < 0.02))
    conclude(*checks)
