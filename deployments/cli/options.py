"""What all commands share: flags made from a pydantic model, and what they print."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from cyclopts import Parameter
from pydantic import BaseModel
from pydantic.fields import FieldInfo

Command = TypeVar("Command", bound=Callable[..., Any])

Json = Annotated[bool, Parameter(help="Print one JSON object on stdout.")]


def flags_from(model: type[BaseModel], *, positional: int = 1) -> Callable[[Command], Command]:
    """Give a command one flag for each field of `model`. The first few can also be `positional`.

    The command's `**values` receives only the flags that the user typed. Their bounds are not
    checked here: the command validates them with the model.
    """

    def decorate(command: Command) -> Command:
        flags = _model_flags(model, positional) + _keyword_only_parameters(command)
        names = [flag.name for flag in flags]

        def wrapper(*arguments: Any, **named: Any) -> Any:
            return command(**dict(zip(names, arguments, strict=False)) | named)

        # cyclopts reads the command's name, help text and flags from these attributes.
        wrapper.__name__ = command.__name__
        wrapper.__doc__ = command.__doc__
        wrapper.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
        return wrapper  # type: ignore[return-value]

    return decorate


def _model_flags(model: type[BaseModel], positional: int) -> list[inspect.Parameter]:
    flags = [_flag(name, field) for name, field in model.model_fields.items()]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [flag.replace(kind=kind) for flag in flags[:positional]] + flags[positional:]


def _keyword_only_parameters(command: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(command).parameters.values()
    return [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    value_type = _base_type(field.annotation)
    has_negative = value_type is bool and not name.startswith("no_")
    negative = f"--no-{name.replace('_', '-')}" if has_negative else ()
    if field.default is None:
        value_type = value_type | None
    help_text = " ".join((field.description or "").split())  # The terminal wraps it anew.
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else field.default,
        annotation=Annotated[value_type, Parameter(help=help_text, negative=negative)],
    )


def _base_type(annotation: Any) -> Any:
    """Strip an annotation of its bounds. Of a union, take the first type that is not None."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _base_type(get_args(annotation)[0])
    if origin in (Union, UnionType):
        members = [member for member in get_args(annotation) if member is not NoneType]
        return _base_type(members[0])
    return annotation


def show(as_json: bool, record: dict[str, Any], *lines: str) -> None:
    """Print a command's result: `record` if the user gave `--json`, and otherwise `lines`."""
    text = json.dumps(record) if as_json else "\n".join(lines)
    # File and class names may contain characters that stdout's encoding does not have.
    encoding = sys.stdout.encoding or "utf-8"
    printable = text.encode(encoding, "backslashreplace").decode(encoding)
    print(printable, flush=True)


def format_columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Format rows as lines of text with left-aligned columns."""
    table = [[str(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines
