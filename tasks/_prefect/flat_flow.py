"""The flow decorator: a flow whose parameters are the fields of one pydantic model.

The parameters are flat because Prefect replaces a nested object whole. Overriding one field of a
nested object would silently reset the others.
"""

import inspect
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, ParamSpec, TypeVar, cast

from prefect import Flow
from prefect.runtime import deployment
from prefect.states import Cancelled, Completed
from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from pixkiln.model_zoo._errors import CancelledError
from pixkiln.tasks._config.documents import validate_model
from pixkiln.tasks._config.settings import load_settings
from pixkiln.tasks._prefect.client import wait_for_prefect
from pixkiln.tasks._prefect.run_names import name_run
from pixkiln.tasks._storage.paths import in_deployment

P = ParamSpec("P")
Params = TypeVar("Params", bound=BaseModel)
R = TypeVar("R")


def flat_flow(
    parameters: Callable[P, Params], subject: Callable[[Params], str]
) -> Callable[[Callable[[Params], R]], Flow[P, R]]:
    """`subject` returns what a run is about, such as its model, for the run's name."""
    model = cast(type[Params], parameters)
    signature = _signature(model)

    def decorate(body: Callable[[Params], R]) -> Flow[P, R]:
        def run(*args: Any, **kwargs: Any) -> Any:
            params = validate_model(model, signature.bind(*args, **kwargs).arguments)
            return _run_body(body, params, subject)

        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(run, name, getattr(body, name))
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
        return Flow(run, name=body.__name__, persist_result=False, validate_parameters=False)

    return decorate


def _run_body(
    body: Callable[[Params], Any], params: Params, subject: Callable[[Params], str]
) -> Any:
    """Run the flow, and wait out a Prefect outage so that its final state is not lost."""
    timeout_seconds = load_settings().jobs.outage_seconds
    token = in_deployment.set(deployment.id is not None)
    try:
        subject_words = PurePath(subject(params)).parts[-2:]
        name_run("-".join((body.__name__, *subject_words)))
        result = body(params)
    except CancelledError as error:
        return Cancelled(message=str(error))
    except Exception:
        wait_for_prefect(timeout_seconds)
        raise
    finally:
        in_deployment.reset(token)
    wait_for_prefect(timeout_seconds)
    return _with_final_state(result)


def _with_final_state(result: Any) -> Any:
    """If the result has a `reason`, show that as the message of the run's final state."""
    reason = getattr(result, "reason", None)
    if not reason:
        return result
    name = "Skipped" if result.skipped else "Completed"
    return Completed(name=name, message=reason, data=result)


def _signature(model: type[BaseModel]) -> inspect.Signature:
    """The first field may be positional. All others are keyword-only."""
    fields = enumerate(model.model_fields.items())
    parameters = [_parameter(name, field, is_first=index == 0) for index, (name, field) in fields]
    return inspect.Signature(parameters)


def _parameter(name: str, field: FieldInfo, *, is_first: bool) -> inspect.Parameter:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if is_first else inspect.Parameter.KEYWORD_ONLY
    default = inspect.Parameter.empty if field.is_required() else field.default
    description = Field(description=field.description)
    return inspect.Parameter(
        name,
        kind,
        default=default,
        annotation=Annotated[field.annotation, *field.metadata, description],
    )
