"""A flow whose parameters are the fields of one model.

They are flat because Prefect replaces a nested object whole: overriding one field of it would
silently reset the others.
"""

import inspect
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, ParamSpec, TypeVar, cast

from prefect import Flow
from prefect.runtime import deployment
from prefect.states import Cancelled, Completed
from pydantic import BaseModel, Field

from pixkiln.model_zoo._errors import CancelledError
from pixkiln.tasks._documents import validated
from pixkiln.tasks._reports.naming import name_run
from pixkiln.tasks._settings import load_settings
from pixkiln.tasks._steps import wait_for_prefect
from pixkiln.tasks._storage.files import in_deployment

P = ParamSpec("P")
Given = TypeVar("Given", bound=BaseModel)
R = TypeVar("R")


def flat_flow(
    parameters: Callable[P, Given], subject: Callable[[Given], str]
) -> Callable[[Callable[[Given], R]], Flow[P, R]]:
    """`subject` says what a run is about, for its name."""
    model = cast(type[Given], parameters)

    def decorate(body: Callable[[Given], R]) -> Flow[P, R]:
        def run(*positional: Any, **named: Any) -> Any:
            given = validated(model, signature.bind(*positional, **named).arguments)
            patience = load_settings().jobs.outage_seconds
            token = in_deployment.set(deployment.id is not None)
            try:
                name_run("-".join((body.__name__, *PurePath(subject(given)).parts[-2:])))
                result = body(given)
            except CancelledError as error:
                return Cancelled(message=str(error))
            except Exception:
                wait_for_prefect(patience)
                raise
            finally:
                in_deployment.reset(token)
            wait_for_prefect(patience)  # Or the final state would be lost.
            if reason := getattr(result, "reason", None):
                name = "Skipped" if vars(result)["skipped"] else "Completed"
                return Completed(name=name, message=reason, data=result)
            return result

        signature = _signature(model)
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(run, name, getattr(body, name))
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
        return Flow(run, name=body.__name__, persist_result=False, validate_parameters=False)

    return decorate


def _signature(model: type[BaseModel]) -> inspect.Signature:
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                name,
                parameter.KEYWORD_ONLY if position else parameter.POSITIONAL_OR_KEYWORD,
                default=parameter.empty if field.is_required() else field.default,
                annotation=Annotated[
                    field.annotation, *field.metadata, Field(description=field.description)
                ],
            )
            for position, (name, field) in enumerate(model.model_fields.items())
        ]
    )
