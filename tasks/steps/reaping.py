"""The step that reaps rentals whose flow has died."""

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.jobs.backends.clore.reaper import reap
from pixkiln.tasks.orchestration.steps import step


@step
def reap_rentals() -> list[int]:
    """End the rentals that no flow follows, and return the ids of their orders."""
    ended, errors = reap()
    if errors:
        raise PixkilnError(" ".join(errors))
    return [rental.order for rental in ended if rental.order is not None]
