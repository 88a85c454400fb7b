"""Custom networks. A model stores their source code, which runs only if it has been trusted.

Reading `pixkiln.toml` imports this file, so it must not import torch.
"""

import hashlib
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from ..card import ModelCard
from ..errors import InputError

_trusted_digests: set[str] = set()


def code_digest(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()


def trust(digests: Iterable[str]) -> None:
    """Allow the code with these digests to run in this process."""
    _trusted_digests.update(digests)


def check_trusted(card: ModelCard) -> None:
    if code_digest(card.code) not in _trusted_digests:
        raise InputError(
            f'The network "{card.network}" contains custom code that is not registered on this '
            'machine. Read "code" in its model.json. If you trust that, save it as a '
            "file that [networks] in pixkiln.toml names, or give Classifier.load trust_code=True."
        )


def build_custom_network(card: ModelCard) -> Any:
    """Run the card's code, and return the result of its `build(classes, image_size)`."""
    check_trusted(card)
    module = ModuleType(f"_pixkiln_network_{code_digest(card.code)[:16]}")
    sys.modules[module.__name__] = module  # A dataclass in the code looks up its module there.
    try:
        compiled = compile(card.code, f"<network {card.network}>", "exec")
        exec(compiled, vars(module))
        return module.build(len(card.classes), card.preprocessing.size)
    except Exception as error:
        raise InputError(
            f'build(classes, image_size) of the network "{card.network}" failed: {error!r}'
        ) from error
