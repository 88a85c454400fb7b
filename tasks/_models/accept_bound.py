"""How much evidence the decision `accept` needs. Reports use this without importing torch."""

import math

ACCEPT_Z = 1.645
"""The accuracy of accepted images must reach the target with a confidence of 95%."""


def min_images_to_accept(target: float) -> int:
    """The fewest images, all of them right, whose lower Wilson bound reaches `target`."""
    return math.ceil(ACCEPT_Z**2 * target / (1 - target))
