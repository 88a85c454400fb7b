"""A full run of `--recipe tutorial`, compared with the same recipe in a plain PyTorch script."""

import statistics

from benchmarks.rig import CIFAR, check_targets, scratch_site

STEPS_PER_EPOCH = 49
# What the plain script reaches.
EXPECTED_ACCURACY = 0.713
EXPECTED_FIRST_LOSS = 1.97
EXPECTED_LAST_LOSS = 0.90


def check_accuracy(accuracy):
    text = f"accuracy {accuracy:.2%} ({EXPECTED_ACCURACY:.1%} within 1.5)"
    return text, abs(accuracy - EXPECTED_ACCURACY) <= 0.015


def check_loss(epoch_name, losses, expected):
    loss = statistics.mean(losses)
    text = f"{epoch_name} epoch's loss {loss:.2f} ({expected:.2f} within 0.1)"
    return text, abs(loss - expected) <= 0.1


def main():
    with scratch_site() as site:
        run = site.json("train", "--dataset", CIFAR, "--recipe", "tutorial", "--log-every", 1)
        losses = [point["values"]["train_loss"] for point in site.events(run["job_id"], "metrics")]
    print(f"trained in {run['train_seconds']:.0f} s")
    check_targets(
        check_accuracy(run["accuracy"]),
        check_loss("first", losses[:STEPS_PER_EPOCH], EXPECTED_FIRST_LOSS),
        check_loss("last", losses[-STEPS_PER_EPOCH:], EXPECTED_LAST_LOSS),
    )


if __name__ == "__main__":
    main()
