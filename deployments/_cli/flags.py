"""A command whose flags are the fields of a parameter model."""

import inspect
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from cyclopts import Parameter
from pydantic import BaseModel
from pydantic.fields import FieldInfo

Command = TypeVar("Command", bound=Callable[..., Any])


def flags_from(model: type[BaseModel]) -> Callable[[Command], Command]:
    """The command's `**values` gets the flags that were typed; the model checks their bounds."""

    def decorate(command: Command) -> Command:
        parameter = inspect.Parameter
        flags = [
            parameter(
                name,
                parameter.KEYWORD_ONLY if position else parameter.POSITIONAL_OR_KEYWORD,
                default=parameter.empty if field.is_required() else field.default,
                annotation=_flag_type(name, field),
            )
            for position, (name, field) in enumerate(model.model_fields.items())
        ]
        own = inspect.signature(command).parameters.values()
        flags += [flag for flag in own if flag.kind is parameter.KEYWORD_ONLY]
        first = flags[0].name

        def run(*positional: Any, **named: Any) -> Any:
            return command(**dict(zip([first], positional, strict=False)), **named)

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        run.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return run  # type: ignore[return-value]

    return decorate


def _flag_type(name: str, field: FieldInfo) -> Any:
    kind = _plain(field.annotation)
    negative = f"--no-{name.replace('_', '-')}" if kind is bool else ()
    optional = kind | None if field.default is None else kind
    return Annotated[optional, Parameter(help=field.description, negative=negative)]


def _plain(annotation: Any) -> Any:
    """Without bounds and None, and only the first of several types."""
    if get_origin(annotation) is Annotated:
        return _plain(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return _plain(next(kind for kind in get_args(annotation) if kind is not NoneType))
    return annotation
