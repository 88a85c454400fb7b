"""A full run of `--recipe speedrun`, compared with airbench94's accuracy on the same files."""

from benchmarks.rig import CIFAR, check_targets, scratch_site

AIRBENCH_ACCURACY = 0.9105


def main():
    with scratch_site() as site:
        accuracy = site.json("train", "--dataset", CIFAR, "--recipe", "speedrun")["accuracy"]
    passed = abs(accuracy - AIRBENCH_ACCURACY) <= 0.005
    check_targets((f"accuracy {accuracy:.2%} ({AIRBENCH_ACCURACY:.2%} within 0.5)", passed))


if __name__ == "__main__":
    main()
