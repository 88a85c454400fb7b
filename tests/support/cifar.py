"""Pixels written in the layouts of CIFAR's official archives."""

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
    """`layout` is cifar-10-batches-bin, cifar-10-batches-py, cifar-100-binary or -python."""
    hundred, binary = "100" in layout, "bin" in layout
    planes = pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1)
    every = np.arange(len(pixels))
    train, test = every[:-tests], every[-tests:]
    parts = {f"data_batch_{i + 1}": part for i, part in enumerate(np.array_split(train, 5))}
    parts = {"train": train, "test": test} if hundred else parts | {"test_batch": test}
    files = {"readme.html": b"<html>"}
    for name, part in parts.items():
        if binary:
            front = [np.zeros(len(part))] * hundred + [labels[part]]
            files[f"{name}.bin"] = (
                np.column_stack([*front, planes[part]]).astype(np.uint8).tobytes()
            )
        else:
            files[name] = _python2_pickle(
                planes[part], "fine_labels" if hundred else "labels", labels[part]
            )
    if binary:
        name = "fine_label_names.txt" if hundred else "batches.meta.txt"
        files[name] = "\n".join([*classes, "", ""]).encode()
    else:
        key = "fine_label_names" if hundred else "label_names"
        files["meta" if hundred else "batches.meta"] = pickle.dumps({key: list(classes)}, 2)
    return tar({f"{layout}/{name}": content for name, content in files.items()})
