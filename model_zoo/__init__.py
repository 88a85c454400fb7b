"""Everything that runs on a GPU node. Names load on first use, because torch is slow to import."""

from typing import TYPE_CHECKING

from ._lazy import lazy_exports

if TYPE_CHECKING:
    from ._classifier import Classifier, Prediction
    from ._images import read_image

__all__ = ["Classifier", "Prediction", "read_image"]
__getattr__ = lazy_exports(
    __name__, {"_classifier": ["Classifier", "Prediction"], "_images": ["read_image"]}
)
