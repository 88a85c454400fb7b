"""What a finished job leaves in its folder. The first rank writes it."""

from dataclasses import asdict, dataclass

from torch import nn

from .._atomic import write_json
from .._card import SEEN_FILE
from .._errors import PixkilnError
from .._events import emit
from .._job import MODEL_FOLDER, RESULT_FILE
from .._weights import write_model
from .session import Session


@dataclass(frozen=True, kw_only=True)
class Outcome:
    steps: int
    steps_per_epoch: int
    kept_epoch: float
    """0 for a probe, whose backbone was not trained."""
    validation: dict[str, float] | None
    resumed_from_step: int


def write_outputs(session: Session, network: nn.Module, outcome: Outcome) -> None:
    """Write the model folder, and then `result.json`, which marks the job as done."""
    train_seconds = session.seconds()
    weights = network.state_dict()
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise PixkilnError("The weights are not finite. Lower lr, or set precision to fp32.")
    seen = (session.folder / SEEN_FILE).read_bytes()
    card = session.checkpointer.making_room(
        lambda: write_model(session.folder / MODEL_FOLDER, session.job.card, weights, seen)
    )
    result = {
        **asdict(outcome),
        "train_seconds": train_seconds,
        "weights_sha256": card.weights_sha256,
    }
    write_json(session.folder / RESULT_FILE, result)
    emit("done", step=outcome.steps)
