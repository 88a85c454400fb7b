"""Converting the published files of the built-in datasets to archives of images."""

import gzip
import hashlib
import io
import pickle
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.runtime.text import read_text
from pixkiln.tasks.storage.archives import Member

_CIFAR_FILE = re.compile(
    r"(?:^|/)cifar-(?:10-batches-(?:bin|py)|100-(?:binary|python))/"
    r"(?P<name>"
    r"(?:data_batch_\d|test_batch|train|test)(?:\.bin)?"  # A batch of images.
    r"|batches\.meta(?:\.txt)?|meta|fine_label_names\.txt"  # The class names.
    r")$"
)
_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE

_MAX_VALUE = 16

FASHION_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_MNIST_LABELS_MD5 = "d53e105ee54ea40749a09fcbcd1e9432"
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def as_members(
    folder: str, stem: str, pixels: NDArray[np.uint8], labels: Sequence[int], classes: Sequence[str]
) -> Iterator[Member]:
    """Yield each image as `folder/class/stem-00000.ppm`. `pixels` is NHWC, or NHW for grayscale.

    A PPM file is a short header and the raw pixels, so it is lossless and needs no encoder.
    """
    if pixels.ndim == 3:
        pixels = pixels[..., None].repeat(3, axis=3)
    height, width = pixels.shape[1:3]
    header = f"P6 {width} {height} 255\n".encode()
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        class_name = classes[label]
        name = f"{folder}/{class_name.replace('/', '-')}/{stem}-{index:05}.ppm"
        yield Member(name, header + image.tobytes(), class_name)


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


def digit_images() -> Iterator[Member]:
    from sklearn.datasets import load_digits  # Imports scikit-learn.

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / _MAX_VALUE)).astype(np.uint8)
    yield from as_members("digits", "digit", pixels, digits.target.tolist(), "0123456789")


def idx_classes(folder: Path) -> Sequence[str]:
    """MNIST's files have the same names as Fashion-MNIST's. Datumaro adds a list of the classes."""
    if (folder / "labels.txt").is_file():
        return read_text(folder / "labels.txt").rstrip("\n").split("\n")
    labels = hashlib.md5((folder / FASHION_FILES[1]).read_bytes(), usedforsecurity=False)
    return list("0123456789") if labels.hexdigest() == _MNIST_LABELS_MD5 else FASHION_CLASSES


def idx_images(paths: Sequence[Path], classes: Sequence[str]) -> Iterator[Member]:
    """`paths` are the four files, in the order of `FASHION_FILES`."""
    for split, (images, labels_file) in (("train", paths[:2]), ("test", paths[2:])):
        pixels, labels = _read_idx(images), _read_idx(labels_file).tolist()
        if pixels.ndim < 3 or len(pixels) != len(labels) or max(labels, default=0) >= len(classes):
            raise InputError(
                f"{labels_file} does not give each image one of {len(classes)} classes."
            )
        yield from as_members(split, split, pixels, labels, classes)


def _read_idx(path: Path) -> NDArray[np.uint8]:
    """An IDX file has a 4-byte header, a big-endian size for each dimension, and the values."""
    try:
        content = gzip.decompress(path.read_bytes())
        dimensions = content[3]
        _, *shape = struct.unpack_from(f">{dimensions}I", content, 4)  # Datumaro's count is wrong.
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(-1, *shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is not a gzipped IDX file ({error}).") from None
