"""What the forms accept, what they say of a mistake, and the advice that their users get."""

import re
from pathlib import Path

import pytest
from prefect.utilities.schema_tools import ValidationError, is_valid_schema, validate

from pixkiln import flows
from pixkiln.deployments.forms import SHORT_FORMS, form_schema
from pixkiln.deployments.register import code_fields, read_specs
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.advice import in_form_terms, remedy_first
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.parameters import PredictParameters, TrainParameters
from pixkiln.tasks.orchestration.servers.state import ui_address

FLOWS = {"train": flows.train, "labels": flows.add_labels, "promote": flows.promote}


def form(deployment):
    flow, name = deployment.split("/")
    schema = FLOWS[flow].parameters.model_dump_for_openapi()
    return form_schema(schema, SHORT_FORMS.get((flow, name)))


@pytest.mark.parametrize(
    ("deployment", "values", "advice"),
    [
        ("train/custom", {"dataset": "photos/cats"}, "An absolute path on the worker"),
        ("train/custom", {"dataset": "/photos", "epochs": 0}, "A number above 0 and of at most"),
        ("train/custom", {"dataset": "/photos", "lr": -1}, "A number above 0"),
        ("train/cifar", {"name": "waste/v2"}, "A name such as waste-v2"),
        ("train/cifar", {"include": "*.png"}, "A list"),
        ("train/retrain", {"optimizer": "lion"}, "One of "),
        ("train/retrain", {"job_id": "a b"}, "An id such as try-2"),
        ("labels/add", {"name": "a", "by": "me", "source": "a.csv"}, "An absolute path"),
        ("promote/version", {"name": "a", "version": 0}, "A whole number of at least 1, or one"),
    ],
)
def test_a_refusal_says_what_to_give(deployment, values, advice):
    with pytest.raises(ValidationError, match=f"Failure reason: '{advice}.*' was expected"):
        validate(values, form(deployment), raise_on_error=True)
    shown = [error.message for error in validate(values, form(deployment))]
    assert not any("does not match" in message for message in shown)


@pytest.mark.parametrize("deployment", ["train/cifar", "train/custom", "train/retrain"])
def test_a_form_takes_every_parameter_stored_nulls_and_pasted_text(deployment):
    values = TrainParameters().model_dump() | {"dataset": " /photos\n", "name": "tiles \n"}
    assert validate(values, form(deployment)) == []
    assert all(field["description"] for field in form(deployment)["properties"].values())


def test_every_deployment_has_a_form_that_takes_its_stored_values():
    for name, spec in read_specs().items():
        shown = SHORT_FORMS.get(tuple(name.split("/")))
        schema = code_fields(spec["entrypoint"], shown)["parameter_openapi_schema"]
        is_valid_schema(schema)
        assert validate(spec["parameters"], schema, ignore_required=True) == []
        assert set(shown or ()) <= schema["properties"].keys()


def test_the_form_of_cifar_is_short_and_has_what_the_manual_passes_to_it():
    """`prefect deployment run` refuses a parameter that the form does not show."""
    root = Path(__file__).parents[2]
    pages = [*root.glob("docs/*.md"), root / "README.md", root / "deployments/demo.py"]
    commands = re.findall("run train/cifar .*", "\n".join(page.read_text() for page in pages))
    passed = {"dataset", "name", "seed", "target", *re.findall(r"-p (\w+)=", " ".join(commands))}
    shown = form("train/cifar")["properties"]
    assert passed <= shown.keys() and len(shown) < 15


def test_a_command_is_told_what_name_to_give_too():
    with pytest.raises(InputError, match=r"name is 'waste/v2'\. Give a name such as waste-v2"):
        validate_model(TrainParameters, {"name": "waste/v2"})


def test_pasted_text_is_trimmed_unless_its_spaces_mean_something(tmp_path):
    (tmp_path / "spaced ").mkdir()
    kept = {"label_separator": " ", "label_column": ["label "], "output": f"{tmp_path}/spaced "}
    params = TrainParameters(dataset=" /photos \r\n", name="tiles\n", group_by="(a) \n", **kept)
    assert (params.dataset, params.name, params.group_by) == ("/photos", "tiles", "(a) ")
    assert params.model_dump(include=set(kept)) == kept
    assert PredictParameters(images="/inbox\n", model="tiles\n").images == ["/inbox"]


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Give that pattern to --group-by.", "Give that pattern to group_by."),
        ("If not, give --no-merge-labels.", "If not, give merge_labels=false."),
        ("Give --no-promote.", "Give no_promote=true."),
        (
            "Give --exclude a.",
            "Give exclude a. The form has no field for exclude: use its JSON tab.",
        ),
        ("Or set fresh.", "Or set fresh. The form has no field for fresh: use its JSON tab."),
        ("Run pixkiln jobs --prune on --seed.png\nsbatch --nodes 2", None),
    ],
)
def test_advice_names_fields_and_no_flags(message, reworded):
    fields = TrainParameters.model_fields
    assert in_form_terms(message, fields, lambda: {"exclude", "fresh"}) == (reworded or message)


def test_a_title_that_is_too_long_starts_with_the_remedy():
    error = (
        "The dataset /mnt/plant/line-3/tiles does not exist. Give the path of a folder or a table."
    )
    assert remedy_first(error).startswith(
        "Give the path of a folder or a table. The dataset …/tiles"
    )
    assert remedy_first("No model. Train one.") == "No model. Train one."


def test_a_link_is_the_same_from_any_address_of_a_server_and_unchanged_for_the_cloud():
    assert ui_address("http://host:4200/api") == ui_address("http://host:4200")
    assert ui_address(ui_address("http://host:4200/")) == ui_address("http://host:4200")
    cloud = "https://app.prefect.cloud/account/1/workspace/2"
    assert ui_address(cloud) == cloud
