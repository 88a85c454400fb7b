"""Labels that are spellings of one class, such as "Cat" and "cat ", or "1" and "1.0"."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.filters import GlobFilter
from pixkiln.tasks.data.formats.records import Listing, label_set
from pixkiln.tasks.runtime.text import format_list

# The zero-width joiners are not among these, because some scripts need them.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"[+-]?[0-9]{1,30}([.,][0-9]{1,30})?")
_WHOLE_NUMBER = re.compile(r"-?[0-9]+([.,]00?|[.,]0{4,})?")  # 1.000 may be a thousand.
_SHORT_WORDS = ("ok", "no", "ng")
_MIN_WORD_LETTERS = 3


def spelling_key(name: str) -> str | Decimal:
    """Equal for names that differ only in case, spaces, invisible characters or a number's form."""
    text = _tidy(_CONTROL.sub("", _tidy(name)))
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text.lower()


def unify_spellings(listings: Sequence[Listing], spec: DatasetSpec, known: Collection[str]) -> None:
    """Give each class one name. `known` are the classes of the model that the labels are for."""
    if spec.merge_labels is False:
        return
    globs = GlobFilter(spec.include, spec.exclude)
    names: list[str] = []
    for listing in listings:
        entries = (entry for entry in listing.entries if entry.labels and not entry.cause)
        if spec.include or spec.exclude:
            entries = (entry for entry in entries if not globs.why_rejected(entry.file.name))
        counts = Counter(name for entry in entries for name in entry.labels)
        names += sorted(counts, key=lambda name: (-counts[name], len(name), name))
    classes = _choose_spellings(names, known, always=bool(spec.merge_labels))
    findings = listings[0].findings
    kept_apart = [group for group in _groups(classes.values()) if len(group) > 1]
    if kept_apart:
        findings.warnings.append(
            f"The model has {_quoted(kept_apart[0])} as separate classes, so they stay separate. "
            "To make them one, give --merge-labels."
        )
    changed = {name: new for name, new in classes.items() if name != new}
    if not changed:
        return
    pairs = format_list(f"{_quoted([name])} as {_quoted([new])}" for name, new in changed.items())
    findings.notes.append(f"Labels that were read as another spelling: {pairs}.")
    for listing in listings:
        for entry in listing.entries:
            if not changed.keys().isdisjoint(entry.labels):
                entry.labels = label_set(*(changed.get(name, name) for name in entry.labels))


def _choose_spellings(
    names: Iterable[str], known: Collection[str], *, always: bool
) -> dict[str, str]:
    """The class of each name: a known one if it can be, and else its first spelling in `names`.

    Unless `always` is set, known classes stay apart, and a doubtful pair is an error.
    """
    known_by_key = {spelling_key(group[0]): group for group in _groups(known)}
    classes: dict[str, str] = {}
    for group in _groups(names):
        own = known_by_key.get(spelling_key(group[0]), [])
        new = [name for name in group if name not in own]
        if new and not always and _is_doubtful([*own, *new]):
            raise InputError(
                f"The labels {_quoted([*own, *new])} may be one class. If they are, give "
                "--merge-labels. If not, give --no-merge-labels."
            )
        printable = (name for name in map(_tidy, group) if name and not _CONTROL.search(name))
        chosen = next((name for name in (*group, *own) if name in own), None) or next(printable, "")
        if not chosen:
            raise InputError(
                f"The label {_quoted(group[:1])} has a control character, or nothing visible. "
                "Correct it. If the file is not UTF-8, give --encoding."
            )
        classes |= {name: name if name in own and not always else chosen for name in group}
    return classes


def known_spellings(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """For each name that is plainly another spelling of a known class, that class."""
    known_by_key = {spelling_key(group[0]): group for group in _groups(sorted(known))}
    matches = {
        name: known_by_key.get(spelling_key(name), []) for name in names if name not in known
    }
    return {
        name: own[0]
        for name, own in matches.items()
        if len(own) == 1 and not _is_doubtful([*own, name])
    }


def _groups(names: Iterable[str]) -> list[list[str]]:
    by_key = defaultdict(list)
    for name in dict.fromkeys(names):
        by_key[spelling_key(name)].append(name)
    return list(by_key.values())


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", name).split()))


def _is_doubtful(spellings: Sequence[str]) -> bool:
    """Two letters such as A and a may be two classes, and so may the sections 1.1 and 1.10."""
    texts = {_tidy(_CONTROL.sub("", _tidy(name))) for name in spellings}
    if len(texts) == 1:
        return False
    key = spelling_key(spellings[0])
    if isinstance(key, Decimal):
        return not all(map(_WHOLE_NUMBER.fullmatch, texts))
    return sum(map(str.islower, key)) < _MIN_WORD_LETTERS and key not in _SHORT_WORDS


def _quoted(names: Iterable[str]) -> str:
    """With escapes for what cannot be seen."""
    return " and ".join(map(repr, names))
