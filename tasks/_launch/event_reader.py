"""Reading the ranks' events from an attempt's log, while that log grows."""

from pathlib import Path

from pixkiln.model_zoo._events import Event, parse


def parse_events(text: str) -> list[Event]:
    """The events in a log's text. All other lines are skipped."""
    parsed = map(parse, text.splitlines())
    return [event for event in parsed if event]


class EventReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[Event]:
        """The events that were added since the last call. An incomplete line is left for later."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            added = file.read()
        complete_lines = added[: added.rfind(b"\n") + 1]
        self._offset += len(complete_lines)
        return parse_events(complete_lines.decode(errors="replace"))
