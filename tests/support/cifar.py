"""Generated images in the layouts of CIFAR's official archives."""

import io
import pickle
import tarfile

import numpy as np


def tar(files, mode="w:gz"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def sample(count, classes):
    """Pixels and labels that are easy to learn: the label decides which channel is brighter."""
    labels = np.arange(count) % len(classes)
    pixels = np.random.default_rng(1).integers(0, 160, (count, 32, 32, 3), np.uint8)
    pixels[np.arange(count), :, :, labels % 3] += 90
    return pixels, labels


def _python2_pickle(planes, key, labels):
    """The opcodes that Python 2 wrote for the published batches: bytes as str, and old numpy."""

    def text(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    def number(value):
        return b"J" + int(value).to_bytes(4, "little", signed=True)

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R(K\x03" + text(b"|")
    dtype += b"NNN" + number(-1) + number(-1) + b"K\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b")
    array += b"\x87R(K\x01" + number(len(planes)) + number(3072) + b"\x86" + dtype + b"\x89"
    array += text(planes.tobytes()) + b"tb"
    listed = b"](" + b"".join(map(number, labels)) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(key.encode()) + listed + b"u."


def archive(layout, pixels, labels, classes, tests):
    """A .tar.gz file in which the last `tests` images are the test split.

    `layout` is cifar-10-batches-bin, cifar-10-batches-py, cifar-100-binary or cifar-100-python.
    """
    is_cifar100 = "100" in layout
    planes = pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1)
    batches = {
        name: (planes[indices], labels[indices])
        for name, indices in _batch_indices(len(pixels), tests, is_cifar100).items()
    }
    make_files = _binary_files if "bin" in layout else _python_files
    files = {"readme.html": b"<html>"} | make_files(batches, classes, is_cifar100)
    return tar({f"{layout}/{name}": content for name, content in files.items()})


def _batch_indices(count, tests, is_cifar100):
    train, test = np.split(np.arange(count), [count - tests])
    if is_cifar100:
        return {"train": train, "test": test}
    batches = {f"data_batch_{n}": part for n, part in enumerate(np.array_split(train, 5), 1)}
    return batches | {"test_batch": test}


def _binary_files(batches, classes, is_cifar100):
    files = {}
    for name, (planes, labels) in batches.items():
        columns = [labels, planes]
        if is_cifar100:
            columns.insert(0, np.zeros(len(labels)))  # The coarse label.
        files[f"{name}.bin"] = np.column_stack(columns).astype(np.uint8).tobytes()
    names_file = "fine_label_names.txt" if is_cifar100 else "batches.meta.txt"
    files[names_file] = "\n".join([*classes, "", ""]).encode()
    return files


def _python_files(batches, classes, is_cifar100):
    files = {}
    labels_key = "fine_labels" if is_cifar100 else "labels"
    for name, (planes, labels) in batches.items():
        files[name] = _python2_pickle(planes, labels_key, labels)
    names_file = "meta" if is_cifar100 else "batches.meta"
    names_key = "fine_label_names" if is_cifar100 else "label_names"
    files[names_file] = pickle.dumps({names_key: list(classes)}, 2)
    return files
