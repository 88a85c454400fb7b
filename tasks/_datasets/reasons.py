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
    NO_LABEL_IN_PATH = "not matched by label_from"

    # Known from a label file.
    NOT_IN_TABLE = "not in the label file"
    MARKED_IN_TABLE = "marked {status} on {place}"
    NO_PATH = "no path on {place}"
    NO_LABEL = "no label on {place}"
    ERROR_VALUE = "no label, but {value}, on {place}"
    UNTAGGED = "has no tag"
    NOT_ANNOTATED = "not labelled yet"
    ANNOTATIONS_DISAGREE = "its annotations disagree: {labels}"
    SEVERAL_FILES = "matches several files: {names}"
    CONTENT_CHANGED = "not the image that was labelled, which was not found elsewhere"
    CONTENT_MISSING = "gone, and no other file has its sha256"
    BAD_SHA256 = "no valid sha256 on {place}"
    NEWER_THAN_TABLE = "changed after its table was written, so it may be another image"

    # Known from an extra dataset.
    RELABELS = "gives its label to {name}"
    LABELLED_LATER = "labelled in an extra dataset"

    # Known from reading and decoding the file.
    TOO_LARGE = "over limits.file_mb = {limit:g}"
    UNREADABLE = "{error}"

    # Known from comparing the file with the others.
    GROUP_HELD_OUT = "held out: its group is in {split}, as {name}"
    IMAGE_HELD_OUT = "held out: the same image is in {split}, as {name}"
    NEAR_DUPLICATE = "a near-duplicate is in {split}, as {name}"
    CONFLICTING_LABELS = "one image under the labels {labels}"
    DUPLICATE = "duplicate of {name}"

    # Read back from a manifest, which stores only the text.
    STORED = "{text}"


_UNLABELLED_KINDS = (
    ReasonKind.NO_LABEL_IN_PATH,
    ReasonKind.NOT_IN_TABLE,
    ReasonKind.UNTAGGED,
    ReasonKind.NOT_ANNOTATED,
)
_CHOSEN_KINDS = (ReasonKind.NOT_INCLUDED, ReasonKind.EXCLUDED, ReasonKind.MARKED_IN_TABLE)


@dataclass(frozen=True, slots=True)
class Reason:
    """Code branches on `kind`. The text is only for people."""

    kind: ReasonKind
    details: dict[str, object] = field(default_factory=dict)
    """The values for the kind's template."""

    @property
    def text(self) -> str:
        return self.kind.value.format_map(self.details)

    @property
    def is_unlabelled(self) -> bool:
        """Whether nobody meant the image to have a label yet."""
        return self.kind in _UNLABELLED_KINDS

    @property
    def is_by_choice(self) -> bool:
        """Whether the user asked for the file to be left out."""
        return self.kind in _CHOSEN_KINDS

    @property
    def allows_negative(self) -> bool:
        """Whether, in a multi-label dataset, this only says that no class applies to the image."""
        return self.kind in (ReasonKind.NO_LABEL, ReasonKind.UNTAGGED)


# These have no details, so all entries can share them.
UNTAGGED = Reason(ReasonKind.UNTAGGED)
NOT_ANNOTATED = Reason(ReasonKind.NOT_ANNOTATED)
NOT_IN_TABLE = Reason(ReasonKind.NOT_IN_TABLE)
