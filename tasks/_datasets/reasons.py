"""Why a listed file is ignored or skipped."""

from dataclasses import dataclass, field
from enum import Enum, unique


@unique
class ReasonKind(Enum):
    """Each value is the template of the text that users see and that manifests store."""

    # Known from the listing.
    SYSTEM_FILE = "hidden or system file"
    NOT_AN_IMAGE = "not an image"
    NOT_INCLUDED = "not matched by include"
    EXCLUDED = "matched by exclude"
    OUTSIDE_SPLIT_FOLDERS = "outside train, val and test"
    OUTSIDE_CLASS_FOLDERS = "not in a class folder"

    # Known from a row of a table.
    MARKED_IN_TABLE = "marked {status} on line {line}"
    NO_PATH = "no path on line {line}"
    NO_LABEL = "no label on line {line}"

    # Known from reading and decoding the file.
    TOO_LARGE = "over limits.file_mb = {limit:g}"
    UNREADABLE = "{error}"

    # Known from comparing the file with the others.
    GROUP_HELD_OUT = "held out: its group is in {split}, as {name}"
    IMAGE_HELD_OUT = "held out: the same image is in {split}, as {name}"
    CONFLICTING_LABELS = "one image under the labels {labels}"
    DUPLICATE = "duplicate of {name}"

    # Read back from a manifest, which stores only the text.
    STORED = "{text}"


@dataclass(frozen=True, slots=True)
class Reason:
    """Code branches on `kind`. The text is only for people."""

    kind: ReasonKind
    details: dict[str, object] = field(default_factory=dict)
    """The values for the kind's template."""

    @property
    def text(self) -> str:
        return self.kind.value.format_map(self.details)
