"""The images of a review, and the pretrained backbone that it looks at them through."""

from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._job import TrainingPlan
from pixkiln.tasks._config.analysis_parameters import ReviewParameters
from pixkiln.tasks._config.parameters import TrainParameters
from pixkiln.tasks._config.settings import Settings
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._datasets.scan import DatasetScan
from pixkiln.tasks._models import state_dicts
from pixkiln.tasks._models.choice import RecipeChooser
from pixkiln.tasks._models.plan import make_plan, network_name


class ReviewImages:
    """It is no dataclass, because Prefect would visit every entry of the scan at each step."""

    def __init__(self, scan: DatasetScan, data: Dataset, chooser: RecipeChooser) -> None:
        self.scan = scan
        self.data = data
        self.limits = chooser.settings.limits
        self._chooser = chooser

    def plan(self, *, gpu: bool) -> TrainingPlan:
        """That of a probe on this machine, so that the two share their cached features."""
        return make_plan(self._chooser, self.data, None, gpu=gpu)


def backbone_chooser(params: ReviewParameters, settings: Settings) -> RecipeChooser:
    """Also checks `model` and `weights`."""
    settings.trust_networks()
    if params.model:
        network_name(params.model, settings)
    if params.weights and not state_dicts.is_weights_file(params.weights):
        raise InputError(
            f'weights is "{params.weights}", but a review takes only a state dict. A model that '
            "was trained on these images has learnt their wrong labels, and would hide them."
        )
    if params.weights:
        state_dicts.check_weights_file(params.weights)
    backbone = params.model_dump(include={"model", "weights", "image_size"})
    return RecipeChooser(TrainParameters(recipe="probe", **backbone), settings)
