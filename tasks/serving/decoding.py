"""Decoding a client's image. Each helper process imports this, so it must stay quick to import."""

import signal
from dataclasses import dataclass
from http import HTTPStatus

from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.images.decoder import ImageError, ImageLimitError, read_pixels
from pixkiln.tasks.runtime.helpers import Crash

_MAX_CPU_SECONDS = 30


@dataclass(frozen=True)
class Failure:
    """Why an image gets no prediction."""

    error: str
    status: HTTPStatus = HTTPStatus.BAD_REQUEST
    """The answer's status, if no other image of the request gets a prediction either."""


def decode(item: tuple[bytes, Preprocessing]) -> bytes | Failure:
    """RGB pixels at the model's input size. A codec that never returns ends the process."""
    signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
    try:
        return read_pixels(*item).tobytes()
    except ImageLimitError as error:
        return Failure(str(error), HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    except ImageError as error:
        return Failure(str(error))
    except Exception as error:  # It would fail the other clients' images in the batch too.
        return Failure(f"the decoder failed ({error!r})")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def as_failure(crash: Crash) -> Failure:
    if crash.exit_code == -signal.SIGPROF:
        return Failure(f"decoding it takes over {_MAX_CPU_SECONDS} s")
    return Failure(crash.text)
