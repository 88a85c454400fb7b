"""`--recipe speedrun` in full, against airbench94 itself on the same files: 91.05%."""

from benchmarks.rig import CIFAR, conclude, scratch_site

if __name__ == "__main__":
    with scratch_site() as site:
        accuracy = site.json("train", "--dataset", CIFAR, "--recipe", "speedrun")["accuracy"]
    conclude((f"accuracy {accuracy:.2%} (91.05% within 0.5)", abs(accuracy - 0.9105) <= 0.005))
