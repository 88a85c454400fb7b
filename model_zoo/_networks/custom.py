"""Networks that a site wrote itself. A model carries the code, which runs only once trusted."""

import hashlib
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .._card import ModelCard
from .._errors import InputError

_trusted: set[str] = set()


def code_digest(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()


def trust(digests: Iterable[str]) -> None:
    _trusted.update(digests)


def build_site_network(card: ModelCard) -> Any:
    if (digest := code_digest(card.code)) not in _trusted:
        raise InputError(
            f'The network "{card.network}" is code of its own, and this machine does not know '
            'that version of it. Read "code" in its model.json. If you trust that, save it as a '
            "file that [networks] in pixkiln.toml names, or give Classifier.load trust_code=True."
        )
    name = f"_pixkiln_network_{digest[:16]}"
    module = sys.modules[name] = ModuleType(name)  # Dataclasses look their module up.
    try:
        exec(compile(card.code, f"<network {card.network}>", "exec"), vars(module))
        return module.build(len(card.classes), card.preprocessing.size)
    except Exception as error:
        raise InputError(
            f'build(classes, image_size) of the network "{card.network}" failed: {error!r}'
        ) from error
