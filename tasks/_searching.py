"""The steps of a hyperparameter search."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from prefect.runtime import flow_run

from pixkiln.model_zoo._errors import CancelledError, InputError, PixkilnError
from pixkiln.tasks._checks import check_parameters
from pixkiln.tasks._config.parameters import TuneParameters
from pixkiln.tasks._config.search_spaces import Space
from pixkiln.tasks._data import prepare_dataset
from pixkiln.tasks._datasets.sources.fetch import Source
from pixkiln.tasks._models import lineage
from pixkiln.tasks._models.time_limit import closing_seconds
from pixkiln.tasks._prefect.steps import log
from pixkiln.tasks._preflight.history import has_champion
from pixkiln.tasks._preflight.request import Request
from pixkiln.tasks._system.home import fingerprint
from pixkiln.tasks._tracking.address import without_credentials
from pixkiln.tasks._tuning.search import Search, Training
from pixkiln.tasks._tuning.space import (
    default_values,
    describe_space,
    is_frozen_probe,
    search_space,
)
from pixkiln.tasks._tuning.storage import locked_study_file


def check_search(params: TuneParameters) -> Request:
    """The default trial's request. Its digest is the search's, for `skip_unchanged`."""
    request = check_parameters(params.for_training())
    request.settings.search_space(params.recipe)
    digest = fingerprint(request.settings_digest, request.settings.tune, params.trials)
    if params.augment == "standard":  # For train that is the default, but here it is not tuned.
        digest = fingerprint(digest, params.augment)
    return replace(request, settings_digest=digest)


def plan_search(default: Training) -> Space:
    request, plan, data = default
    if not data.counts["val"] and not is_frozen_probe(plan.recipe):
        raise InputError(
            f"{data.title} has no validation images to compare trials on. Add images or groups, "
            "or give train, val and test folders."
        )
    inherited = lineage.inherited_images(plan.start, is_probe=plan.recipe.probe)
    if not is_frozen_probe(plan.recipe) and lineage.spent_validation(inherited, data).all():
        raise InputError(
            f"The starting model was trained on all validation images of {data.title}, so none is "
            "left to compare trials on. Add new images, or unset weights and warm_start."
        )
    space = search_space(request.params, plan, request.settings)
    log.info(f"The search space: {describe_space(space)}.")
    return space


@contextmanager
def claim_search(
    params: TuneParameters, source: Source, default: Training, space: Space
) -> Iterator[Search]:
    """Lock the search, new or resumed. Its trials, and registering its winner, go inside."""
    from pixkiln.tasks._tracking import registry, runs  # Imports mlflow.
    from pixkiln.tasks._tuning.study import Study  # Imports Optuna.

    request, plan, data = default
    run = flow_run.id or uuid.uuid4().hex
    defaults = default_values(request.params, plan, space)
    with locked_study_file(default, space, params.job_id, run if params.fresh else None) as path:
        study = Study(path, space, defaults, params.trials)
        search_id = study.remember_id(params.job_id)
        if study.results():
            log.info(f"Search {search_id} has {len(study.results())} finished trial(s) already.")
        closing = 0.0
        if params.time_limit_minutes:
            closing = closing_seconds(plan.card, data.counts, has_champion=has_champion(request))
        search = Search(
            search_id=search_id,
            study=study,
            space=space,
            default=default,
            prepare=lambda trial_request: prepare_dataset.fn(source, trial_request),
            time_limit_minutes=params.time_limit_minutes,
            closing_seconds=closing,
            mlflow_run_id=_open_mlflow_run(search_id, default, space),
        )
        status = "KILLED"
        try:
            yield search
            status = "FINISHED"
        except Exception as error:
            status = "KILLED" if isinstance(error, CancelledError) else "FAILED"
            raise
        finally:
            with suppress(PixkilnError):
                runs.close_run(search.mlflow_run_id, status)
                registry.refresh_snapshot()


def _open_mlflow_run(search_id: str, default: Training, space: Space) -> str:
    from pixkiln.tasks._tracking import runs  # Imports mlflow.

    request, plan, data = default
    parameters = {"dataset": data.title, "recipe": plan.recipe.name, "metric": plan.recipe.metric}
    return runs.open_run(
        model=request.name,
        job_key=f"search-{search_id}",
        title=flow_run.name or search_id,
        parameters={**parameters, "space": describe_space(space)},
        tags={"pixkiln.flow_run_url": without_credentials(flow_run.ui_url or "")},
        artifact_root=request.settings.artifact_root,
        timeout_seconds=request.settings.jobs.outage_seconds,
    )
