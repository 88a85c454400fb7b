"""The nulls that Prefect's schedule dialog stores. tests/deployments/test_browser.py drives it."""

from pixkiln.tasks.config.parameters import PredictParameters, TrainParameters
from pixkiln.tasks.orchestration.deployments import fill_nulls


def as_scheduled(model, deployed, **overrides):
    """The parameters that Prefect gives a run of such a schedule."""
    nulls = {name: None for name, field in model.model_fields.items() if field.default is None}
    return deployed | nulls | overrides


def test_a_null_takes_the_deployments_value_and_the_schedules_own_values_win():
    deployed = {"dataset": "digits", "budget": 2, "group_by": "(.*)_", "epochs": 9, "spot": False}
    scheduled = as_scheduled(TrainParameters, deployed, epochs=1)
    assert fill_nulls(TrainParameters, scheduled, deployed) == deployed | {"epochs": 1}


def test_a_scheduled_prediction_keeps_its_model_and_output():
    deployed = {"images": "/new", "model": "tiles", "output": "/rows.csv"}
    scheduled = as_scheduled(PredictParameters, deployed)
    assert fill_nulls(PredictParameters, scheduled, deployed) == deployed


def test_a_schedule_can_give_weights_where_the_deployment_has_a_model():
    deployed = {"images": "/new", "model": "tiles", "output": "/rows.csv"}
    scheduled = as_scheduled(PredictParameters, deployed, weights="/a.pth")
    filled = fill_nulls(PredictParameters, scheduled, deployed)
    assert filled == deployed | {"model": None, "weights": "/a.pth"}
