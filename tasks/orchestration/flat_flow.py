"""The flow decorator: a flow whose parameters are the fields of one pydantic model.

The parameters are flat because Prefect replaces a nested object whole. Overriding one field of a
nested object would silently reset the others.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import PurePath
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar, cast

from prefect import Flow, State
from prefect.exceptions import TerminationSignal
from prefect.runtime import deployment
from prefect.states import Cancelled, Completed, Failed
from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from pixkiln.model_zoo.errors import CancelledError, PixkilnError
from pixkiln.tasks.config.advice import in_form_terms
from pixkiln.tasks.config.documents import validate_model
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.orchestration.client import (
    CANCELLED_MESSAGE,
    call_prefect,
    is_cancellation,
    is_workers_run,
    wait_for_prefect,
)
from pixkiln.tasks.orchestration.deployments import with_deployment_values
from pixkiln.tasks.orchestration.runs import clear_outcome, name_run, show_failure
from pixkiln.tasks.orchestration.servers.defaults import default_servers
from pixkiln.tasks.orchestration.steps import for_the_reader
from pixkiln.tasks.runtime.failures import expected_failures, mask_passwords
from pixkiln.tasks.runtime.machine import collect_garbage_rarely
from pixkiln.tasks.storage.base import in_deployment

P = ParamSpec("P")
Params = TypeVar("Params", bound=BaseModel)
R = TypeVar("R")

_INTERRUPTED_MESSAGE = "The run was stopped with Ctrl-C."
_unmasked: ContextVar[Mapping[str, Any]] = ContextVar("unmasked", default=MappingProxyType({}))
"""The parameters of the flow that is being called, for which Prefect was given masked ones."""


class _InterruptedError(CancelledError):
    """Stands for Ctrl-C inside Prefect's engine, which would take that for a crash."""


class _PixkilnFlow(Flow[P, R]):
    """A flow that finds its servers when it is called from Python."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with expected_failures(), default_servers(), _masking(self, args, kwargs) as masked:
                result = super().__call__(*masked.args, **masked.kwargs)
        except _InterruptedError:
            raise KeyboardInterrupt from None
        if isinstance(result, State) and result.message == _INTERRUPTED_MESSAGE:
            raise KeyboardInterrupt
        return result

    def with_options(self, **options: Any) -> Flow[P, R]:
        copy = super().with_options(**options)
        copy.__class__ = type(self)  # Prefect makes a plain Flow.
        return copy


class _Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextmanager
def _masking(
    flow: Flow[P, R], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[_Arguments]:
    """Prefect stores and shows a run's parameters, so it gets no password that is in an address."""
    given = dict(zip(inspect.signature(flow.fn).parameters, args, strict=False)) | kwargs
    token = _unmasked.set({name: v for name, v in given.items() if _masked(v) is not v})
    try:
        yield _Arguments(tuple(map(_masked, args)), {k: _masked(v) for k, v in kwargs.items()})
    finally:
        _unmasked.reset(token)


def _masked(value: Any) -> Any:
    """The value itself, if it has no secret."""
    if isinstance(value, str) and mask_passwords(value) != value:
        return mask_passwords(value)
    if isinstance(value, list | tuple) and any(_masked(item) is not item for item in value):
        return [_masked(item) for item in value]
    return value


def flat_flow(
    parameters: Callable[P, Params], subject: Callable[[Params], str]
) -> Callable[[Callable[[Params], R]], Flow[P, R]]:
    """`subject` returns what a run is about, such as its model, for the run's name."""
    model = cast(type[Params], parameters)
    signature = _signature(model)

    def decorate(body: Callable[[Params], R]) -> Flow[P, R]:
        def start(arguments: Mapping[str, Any]) -> R:
            if is_workers_run():
                collect_garbage_rarely()
            clear_outcome()
            params = validate_model(model, with_deployment_values(model, arguments))
            subject_words = PurePath(mask_passwords(subject(params))).parts[-2:]
            name_run("-".join((body.__name__, *subject_words)))
            return body(params)

        def run(*args: Any, **kwargs: Any) -> Any:
            arguments = {**signature.bind(*args, **kwargs).arguments, **_unmasked.get()}
            with _as_deployed(model):
                return _run_to_final_state(body.__name__, lambda: start(arguments))

        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(run, name, getattr(body, name))
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
        return _PixkilnFlow(
            run, name=body.__name__, persist_result=False, validate_parameters=False
        )

    return decorate


@contextmanager
def _as_deployed(model: type[BaseModel]) -> Iterator[None]:
    """A deployment's run takes no relative paths, and its advice names the form's fields."""
    deployment_id = deployment.id

    @functools.cache
    def hidden() -> set[str]:
        with suppress(Exception):
            stored = call_prefect(lambda client: client.read_deployment(deployment_id))
            if schema := stored.parameter_openapi_schema:
                return set(model.model_fields) - set(schema["properties"])
        return set()

    def reword(message: str) -> str:
        return in_form_terms(message, model.model_fields, hidden) if deployment_id else message

    tokens = in_deployment.set(deployment_id is not None), for_the_reader.set(reword)
    try:
        yield
    finally:
        in_deployment.reset(tokens[0])
        for_the_reader.reset(tokens[1])


def _run_to_final_state(flow_name: str, body: Callable[[], Any]) -> Any:
    """Run the flow, and wait out a Prefect outage so that its final state is not lost."""
    timeout_seconds = 0.0
    try:
        with expected_failures():
            timeout_seconds = load_settings().jobs.outage_seconds
            result = body()
    except (CancelledError, KeyboardInterrupt, TerminationSignal) as error:
        state = _cancelled_state(error)
        if state is None:
            raise
        return state
    except Exception as error:
        wait_for_prefect(timeout_seconds)
        name_run(flow_name)  # A run with invalid parameters has not been named yet.
        if isinstance(error, PixkilnError):
            message = for_the_reader.get()(str(error))
            show_failure(message)
            return Failed(message=message, data=error)
        show_failure(f"{type(error).__name__}: {error}")
        raise
    wait_for_prefect(timeout_seconds)
    return _with_final_state(result)


def _cancelled_state(error: BaseException) -> State[Any] | None:
    """None if the error must go on to Prefect's engine."""
    if not is_cancellation(error):
        return None
    if isinstance(error, KeyboardInterrupt):
        return Cancelled(message=_INTERRUPTED_MESSAGE, data=_InterruptedError())
    if isinstance(error, TerminationSignal) and not is_workers_run():
        return None  # This is a subflow, and the signal must stop its parent too.
    return Cancelled(message=CANCELLED_MESSAGE)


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
