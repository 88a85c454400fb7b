"""Everything that runs on a GPU node. Names load on first use, because torch is slow to import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .images.decoder import read_image
    from .model.classifier import Classifier, Prediction

__all__ = ["Classifier", "Prediction", "read_image"]
_MODULE_OF = {
    "Classifier": ".model.classifier",
    "Prediction": ".model.classifier",
    "read_image": ".images.decoder",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name], __name__), name)
