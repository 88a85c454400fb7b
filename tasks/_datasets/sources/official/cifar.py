"""CIFAR-10 and CIFAR-100, in both the binary and the Python (pickle) version."""

import io
import pickle
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets.sources.official.arrays import as_members
from pixkiln.tasks._storage.archives import Member

_CIFAR_FILE = re.compile(
    r"(?:^|/)cifar-(?:10-batches-(?:bin|py)|100-(?:binary|python))/"
    r"(?P<name>"
    r"(?:data_batch_\d|test_batch|train|test)(?:\.bin)?"  # A batch of images.
    r"|batches\.meta(?:\.txt)?|meta|fine_label_names\.txt"  # The class names.
    r")$"
)
_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE


def expand_cifar(members: Iterable[Member]) -> Iterator[Member]:
    """Replace CIFAR's batch files with the images in them. Other members pass through."""
    files = {}
    for member in members:
        match = _CIFAR_FILE.search(member.name)
        if match:
            files[match["name"]] = member.content or b""
        else:
            yield member
    if not files:
        return
    try:
        yield from _read_batches(files)
    except (KeyError, ValueError, IndexError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"These are not CIFAR's files as published: {error}.") from None


def _read_batches(files: dict[str, bytes]) -> Iterator[Member]:
    classes = _read_class_names(files)
    # A binary record of CIFAR-100 has a coarse label before the fine one.
    label_bytes = 2 if "fine_label_names.txt" in files else 1
    batch_names = [name for name in files if name.startswith(("data", "train", "test"))]
    for name in sorted(batch_names):
        if name.endswith(".bin"):
            records = np.frombuffer(files[name], np.uint8).reshape(-1, label_bytes + _IMAGE_BYTES)
            labels = records[:, label_bytes - 1].tolist()
            values = records[:, label_bytes:]
        else:
            batch = _unpickle_safely(files[name])
            labels = batch.get("fine_labels") or batch["labels"]
            values = np.frombuffer(batch["data"].content, np.uint8)
        pixels = values.reshape(-1, 3, _SIDE, _SIDE).transpose(0, 2, 3, 1)  # NCHW to NHWC.
        split = "test" if name.startswith("test") else "train"
        yield from as_members(split, name.removesuffix(".bin"), pixels, labels, classes)


def _read_class_names(files: dict[str, bytes]) -> list[str]:
    text = files.get("fine_label_names.txt") or files.get("batches.meta.txt")
    if text:
        return text.decode().split()
    meta = _unpickle_safely(files.get("meta") or files["batches.meta"])
    names = meta.get("fine_label_names") or meta["label_names"]
    return [_to_str(name) for name in names]


def _unpickle_safely(content: bytes) -> dict[str, Any]:
    stored = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
    return {_to_str(key): value for key, value in dict(stored).items()}


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads plain data and the bytes of numpy arrays. It never runs code that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            return _ArrayStub
        if (module, name) == ("_codecs", "encode"):  # Python 3 pickles bytes as this call.
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"the pickle asks for {module}.{name}, which is never run")


class _ArrayStub:
    """Takes the place of numpy's classes in a pickle, and keeps only the array's raw bytes."""

    def __init__(self, *arguments: Any) -> None:
        self.content = arguments[0] if arguments else b""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.content = state[-1]


def _to_str(value: str | bytes) -> str:
    """Python 2 wrote the published pickles, so their strings load as bytes."""
    return value.decode("latin1") if isinstance(value, bytes) else value
