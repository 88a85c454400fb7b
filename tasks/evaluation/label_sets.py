"""The labels of a multi-label image as one text, so that two sets of labels compare with `==`."""

import json
from collections.abc import Iterable


def as_text(labels: Iterable[str]) -> str:
    """A sorted JSON list, as the manifest has it."""
    return json.dumps(sorted(labels), ensure_ascii=False)


def kind_name(multi_label: bool) -> str:
    return "multi-label" if multi_label else "single-label"
