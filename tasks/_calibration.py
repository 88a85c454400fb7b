"""The step that calibrates a trained model."""

from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._job import MODEL_FOLDER
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._launch.jobs import Job
from pixkiln.tasks._prefect.steps import log, step
from pixkiln.tasks._preflight.request import Request
from pixkiln.tasks._reports.confidence import describe_calibration, describe_refutation


@step
def calibrate_model(job: Job, request: Request, data: Dataset) -> None:
    """Store a temperature and the thresholds for decisions in the job's model, after training.

    They are fitted on held-out images. A model that has none stays uncalibrated. If the test
    split refutes the target accuracy, the model accepts nothing.
    """
    from pixkiln.tasks._inference.calibration import calibrate, check_promise  # Imports torch.

    model = job.folder / MODEL_FOLDER
    if job.record.state == "done" and not read_card(model).calibration:
        log.info(f"Job {job.id} finished without a calibration, and its model stays as it is.")
        return
    calibrate(job.folder, data, request.params.target_accuracy)
    check_promise(model, data, request.settings.limits)
    card = read_card(model)
    report = log.warning if describe_refutation(card) else log.info
    report(describe_calibration(card))
