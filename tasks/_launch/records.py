"""Reading the JSON record of a job or a rental, which may be damaged."""

import json
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from pixkiln.model_zoo._card import check_version
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._system.home import home

Record = TypeVar("Record")


class DamagedRecordError(InputError):
    """A record's file exists, but is empty, unreadable or not a record."""


def read_record(path: Path, record_type: type[Record], max_version: int, advice: str) -> Record:
    """`advice` ends the message for a damaged file. A missing file raises what `open` raises."""
    try:
        stored = json.loads(path.read_bytes())
        check_version(f"record, {path},", stored.pop("format_version"), max_version)
        _move_handle_here(stored.get("handle"))
        record: Record = _validator(record_type).validate_python(stored)  # type: ignore[arg-type]
    except (FileNotFoundError, NotADirectoryError, InputError):
        raise
    except OSError as error:
        raise DamagedRecordError(f"Cannot read {path} ({error.strerror}). {advice}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedRecordError(f"{path} is damaged. {advice}") from None
    return record


def _move_handle_here(handle: dict[str, Any] | None) -> None:
    """The home may have been moved or copied since the handle was stored."""
    if not handle or "job" not in handle or Path(handle["job"]).parent.name != "jobs":
        return
    before = Path(handle["job"])
    now = home() / "jobs" / before.name
    if before.resolve() != now.resolve():
        handle["job"] = str(now)
        handle["log"] = str(now / Path(handle["log"]).name)


@cache
def _validator(record_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(record_type)
