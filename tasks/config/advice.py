"""A message's advice, for the reader of a deployment's run: they have a form, and no flags."""

import re
from collections.abc import Callable, Collection, Mapping

from pydantic.fields import FieldInfo

from pixkiln.tasks.runtime.text import format_list

_FLAG = re.compile(r"(?<= )--(no-)?([a-z][a-z-]*)(?=[ ,;]|\.(?!\w)|$)")
# A parameter such as `model` is an ordinary word too, so only a flag can stand for it.
_PARAMETER = re.compile(r"(?<= )([a-z]+(?:_[a-z]+)+|fresh)(?=[ ,;=]|\.(?!\w)|$)")
_SENTENCE_END = re.compile(r"(?<=[.?]) (?=[A-Z])")
_FOLDERS = re.compile(r"(?<![^\s\"])/(?:[^\s/\"]+/){2,}(?=[^\s/\"])")
_TITLE_WIDTH = 66  # What Prefect shows of a run's name, in a window of 1,280 px.


def in_form_terms(
    message: str, fields: Mapping[str, FieldInfo], hidden: Callable[[], Collection[str]]
) -> str:
    """Write the flags of `fields` as parameters, and say where to give those that the form lacks.

    `hidden` returns these. It asks a server, so it is called only if a parameter is named.
    """
    named = _PARAMETER.findall(message)

    def as_parameter(flag: re.Match[str]) -> str:
        whole, negated = (text.replace("-", "_") for text in (flag[0][2:], flag[2]))
        name = whole if whole in fields else negated
        if name not in fields:
            return flag[0]
        named.append(name)
        if fields[name].annotation not in (bool, bool | None):
            return name
        return f"{name}={'true' if name == whole else 'false'}"

    reason, *details = message.split("\n", 1)  # The details are another program's output.
    reason = _FLAG.sub(as_parameter, reason)
    if lacking := [name for name in dict.fromkeys(named) if name in fields and name in hidden()]:
        reason += f" The form has no field for {format_list(lacking)}: use its JSON tab."
    return "\n".join([reason, *details])


def remedy_first(reason: str) -> str:
    """An error for a title. The finding comes first, but goes last if it would hide the rest."""
    short = _FOLDERS.sub("…/", reason)
    if len(" ".join(_SENTENCE_END.split(short)[:2])) <= _TITLE_WIDTH:
        return short
    return " ".join(reversed(_SENTENCE_END.split(short, maxsplit=1)))
