"""The official files of CIFAR, Fashion-MNIST and digits, read as archives of class folders."""

import gzip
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

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._storage.archives import Member

FASHION_FILES = tuple(
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
)
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_CIFAR_MEMBER = re.compile(
    r"(?:^|/)cifar-(?:10-batches-(?:bin|py)|100-(?:binary|python))/"
    r"((?:data_batch_\d|test_batch|train|test)(?:\.bin)?|batches\.meta(?:\.txt)?|meta"
    r"|fine_label_names\.txt)$"
)


def expand_cifar(members: Iterable[Member]) -> Iterator[Member]:
    """Pass members through, but turn CIFAR's batch files into the images that they hold."""
    files = {}
    for member in members:
        if found := _CIFAR_MEMBER.search(member.name):
            files[found[1]] = member.content or b""
        else:
            yield member
    try:
        yield from _cifar_images(files) if files else ()
    except (KeyError, ValueError, IndexError, TypeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"These are not CIFAR's files as published: {error}.") from None


def _cifar_images(files: dict[str, bytes]) -> Iterator[Member]:
    label_bytes = 2 if "fine_label_names.txt" in files else 1
    if text := files.get("fine_label_names.txt") or files.get("batches.meta.txt"):
        classes = text.decode().split()
    else:
        meta = _load_plain_data(files.get("meta") or files["batches.meta"])
        classes = [_text(n) for n in meta.get("fine_label_names") or meta["label_names"]]
    for name in sorted(name for name in files if name.startswith(("data", "train", "test"))):
        if name.endswith(".bin"):
            records = np.frombuffer(files[name], np.uint8).reshape(-1, label_bytes + 3072)
            labels, planes = records[:, label_bytes - 1].tolist(), records[:, label_bytes:]
        else:
            batch = _load_plain_data(files[name])
            labels = batch.get("fine_labels") or batch["labels"]
            planes = np.frombuffer(batch["data"].content, np.uint8)
        pixels = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        split = "test" if name.startswith("test") else "train"
        yield from _as_files(split, name.removesuffix(".bin"), pixels, labels, classes)


def fashion_images(paths: Sequence[Path]) -> Iterator[Member]:
    """`paths` are the four files, in the order of FASHION_FILES."""
    for split, (images, labels) in (("train", paths[:2]), ("test", paths[2:])):
        yield from _as_files(split, split, _idx(images), _idx(labels).tolist(), _FASHION_CLASSES)


def digit_images() -> Iterator[Member]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    yield from _as_files("digits", "digit", pixels, digits.target.tolist(), "0123456789")


def _as_files(
    folder: str, stem: str, pixels: NDArray[np.uint8], labels: Sequence[int], classes: Sequence[str]
) -> Iterator[Member]:
    """PPM is the pixels behind a short header, so nothing is lost."""
    if pixels.ndim == 3:
        pixels = pixels[..., None].repeat(3, axis=3)
    header = f"P6 {pixels.shape[2]} {pixels.shape[1]} 255\n".encode()
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        name = f"{folder}/{classes[label].replace('/', '-')}/{stem}-{index:05}.ppm"
        yield Member(name, header + image.tobytes(), classes[label])


def _idx(path: Path) -> NDArray[np.uint8]:
    try:
        content = gzip.decompress(path.read_bytes())
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is not a gzipped IDX file ({error}).") from None


class _ArrayBytes:
    """Stands in for numpy's classes in a pickle, and keeps only the raw bytes."""

    def __init__(self, *arguments: Any) -> None:
        self.content = arguments[0] if arguments else b""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.content = state[-1]


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            return _ArrayBytes
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"the pickle asks for {module}.{name}, which is never run")


def _load_plain_data(content: bytes) -> dict[str, Any]:
    stored = _DataOnly(io.BytesIO(content), encoding="bytes").load()
    return {_text(key): value for key, value in dict(stored).items()}


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value
