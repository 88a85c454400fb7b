"""Folders for patients or subjects, as medical datasets have them. They are groups, not classes."""

import re
from collections.abc import Collection, Sequence

from pixkiln.tasks.data.formats.records import Findings
from pixkiln.tasks.data.manifest import Entry

_NAME = r"(patient|subject|participant|sub|pid|case)[-_ ]?\d+"
_FOLDER = re.compile(rf"(?:^|/)({_NAME})/", re.IGNORECASE)
_MIN_GROUPS = 10
"""Fewer would often leave a split empty."""


def are_patients(folders: Collection[str]) -> bool:
    return all(re.fullmatch(_NAME, name, re.IGNORECASE) for name in folders)


def group_by_patient(images: Sequence[Entry], findings: Findings) -> None:
    """Only if every image has a patient, and no two patients' folders have the same name."""
    matches = []
    for entry in images:
        match = None if entry.group else _FOLDER.search(entry.file.name)
        if not match:
            return
        matches.append(match)
    names = {match[1] for match in matches}
    if _MIN_GROUPS <= len(names) == len({match.string[: match.end()] for match in matches}):
        for entry, match in zip(images, matches, strict=True):
            entry.group = match[1]
        findings.notes.append(f"The images in a folder such as {min(names)} stay in one split.")
