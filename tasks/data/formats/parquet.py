"""The readers for parquet and Arrow files: label tables, and Hugging Face's, which hold the images.

Images are copied into the cache a few at a time, so a file may be larger than memory.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats.columns import Table, find_column
from pixkiln.tasks.data.formats.delimited import Record
from pixkiln.tasks.data.formats.json_records import cell_text
from pixkiln.tasks.data.formats.records import LabelFile, Labels, NoLabelsError
from pixkiln.tasks.data.formats.tables import read_table
from pixkiln.tasks.data.manifest import NOT_ANNOTATED
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.storage import archives
from pixkiln.tasks.storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks.storage.store import open_file

SUFFIXES = (".parquet", ".arrow")
_BULKY_TYPE = re.compile(r"binary|list<.*(float|double)")  # Images and embeddings.
_IMAGES_PER_BATCH = 16
_ROWS_PER_BATCH = 64
_BUFFER_BYTES = 2**20
_BYTES_PER_ROW = 16  # Millions of equal rows take almost no space, and must count too.


class _File(NamedTuple):
    schema: Any
    batches: Callable[[int, list[str]], Iterator[Any]]
    """Takes the most rows in a batch, and the columns. "image.path" is one field of a column."""


def format_of(source: LabelFile) -> str:
    return f"Hugging Face {_kind(source)}"


def image_column(source: LabelFile) -> str | None:
    """The column that holds the images' bytes, if there is one."""
    with _open(source) as file:
        schema = file.schema
    names = [field.name for field in schema if _holds_bytes(field.type)]
    features = _features(schema)
    names = [name for name in names if features.get(name, {}).get("_type", "Image") == "Image"]
    if source.spec.path_column:
        index = find_column(schema.names, source.spec.path_column)
        return schema.names[index] if index is not None and schema.names[index] in names else None
    if len(names) > 1:
        raise NoLabelsError(
            f"{source.title} has images in {' and '.join(names)}. Name one with --path-column."
        )
    return names[0] if names else None


def read_label_table(source: LabelFile) -> Labels:
    """Each row of a file with images gets the path that `extract_images` gives its image."""
    images = image_column(source)
    with _open(source) as file:
        schema = file.schema
        features = _features(schema)
        class_names = {name: _class_names(features.get(name)) for name in schema.names}
        records = list(_read_records(source, file, images, class_names))
    table = Table(
        format_of(source) if images else f"{_kind(source)} table",
        schema.names,
        records,
        unit="row",
        path_column=schema.names.index(images) if images else None,
        label_columns=[index for index, name in enumerate(schema.names) if class_names[name]],
        no_label=NOT_ANNOTATED if images else None,
    )
    return read_table(source, table)


def extract_images(source: LabelFile, column: str) -> list[StoredFile]:
    def members() -> Iterator[archives.Member]:
        guard = archives.SizeGuard(source.title, source.file.size, source.limits)
        with _open(source) as file:
            batches = file.batches(_IMAGES_PER_BATCH, [column])
            images = (image for batch in batches for image in batch.column(0).to_pylist())
            for number, image in enumerate(images, 1):
                content, path = _bytes_and_path(image)
                if content is not None:
                    name = _image_name(source, number, path)
                    guard.add(name, len(content))
                    yield archives.Member(name, content)

    file = source.file
    key = fingerprint("parquet", file.name, file.location, file.offset, file.stamp, column)
    return archives.list_unpacked(archives.unpack(key, members))


def stored_path(name: str) -> str:
    """The path that the file stores for the image of this name. It may be empty."""
    return "".join(name.split("/", 2)[2:])


def _read_records(
    source: LabelFile, file: _File, images: str | None, class_names: dict[str, list[str]]
) -> Iterator[Record]:
    schema = file.schema
    wanted = [field.name for field in schema if not _BULKY_TYPE.search(str(field.type))]
    stored_paths = images and str(schema.field(images).type).startswith("struct")
    if stored_paths and schema.field(images).type.get_field_index("path") >= 0:
        wanted.append(f"{images}.path")
    for number, row in enumerate(_rows(source, file, wanted), 1):
        if images:
            row[images] = _image_name(source, number, _bytes_and_path(row.get(images))[1])
        cells = [_cell(row.get(name), class_names[name]) for name in schema.names]
        yield Record(number, number, cells)


def _rows(source: LabelFile, file: _File, columns: list[str]) -> Iterator[dict[str, Any]]:
    """A value that repeats is stored once, so the sizes that the file lists can be far too low."""
    guard = archives.SizeGuard(source.title, source.file.size, source.limits)
    for batch in file.batches(_ROWS_PER_BATCH, columns):
        guard.add("its text", batch.nbytes)
        yield from batch.to_pylist()


def _image_name(source: LabelFile, number: int, path: str) -> str:
    """Such as `train-0.parquet/17/cat.jpg`. The stored path comes last, for globs and group_by."""
    folder = f"{posixpath.basename(source.file.name)}/{number}"
    return f"{folder}/{path}" if path else folder


def _bytes_and_path(image: object) -> tuple[bytes | None, str]:
    if isinstance(image, dict):
        return _bytes_and_path(image.get("bytes"))[0], str(image.get("path") or "")
    return (image if isinstance(image, bytes) else None), ""


def _cell(value: object, class_names: list[str]) -> str:
    if class_names and isinstance(value, list):
        return cell_text([_cell(item, class_names) for item in value])
    if class_names and isinstance(value, int):
        if value >= len(class_names):
            raise ValueError(f"a label is {value}, but there are {len(class_names)} class names")
        return class_names[value] if value >= 0 else ""
    return cell_text(value)


def _holds_bytes(column_type: Any) -> bool:
    text = str(column_type)
    return text.endswith("binary") or (text.startswith("struct<") and "bytes: " in text)


def _features(schema: Any) -> dict[str, Any]:
    """The types that the `datasets` library stores for the columns."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        # Older versions write a list of labels as a list, and newer ones as {"feature": ...}.
        return {
            name: dict(kind[0] if isinstance(kind, list) else kind.get("feature", kind))
            for name, kind in features.items()
        }
    return {}


def _class_names(feature: dict[str, Any] | None) -> list[str]:
    names = feature.get("names") if feature and feature.get("_type") == "ClassLabel" else None
    return [str(name) for name in names] if isinstance(names, list) else []


def _kind(source: LabelFile) -> str:
    return "Arrow" if source.file.name.lower().endswith(".arrow") else "parquet"


def _parquet_batches(source: LabelFile, file: Any, rows: int, columns: list[str]) -> Iterator[Any]:
    """A parquet file lists its sizes, so the limits are checked before anything is decompressed."""
    guard = archives.SizeGuard(
        source.title, source.file.size, source.limits, allow_large_files=True
    )
    for index in range(file.metadata.num_row_groups):
        group = file.metadata.row_group(index)
        guard.add(f"row group {index}", group.total_byte_size + group.num_rows * _BYTES_PER_ROW)
    yield from file.iter_batches(rows, columns=columns, use_threads=False)


def _arrow_batches(source: LabelFile, reader: Any, rows: int, columns: list[str]) -> Iterator[Any]:
    import pyarrow  # Slow to import.

    guard = archives.SizeGuard(
        source.title, source.file.size, source.limits, allow_large_files=True
    )
    for batch in reader:
        guard.add("its rows", batch.nbytes + batch.num_rows * _BYTES_PER_ROW)
        batch.validate(full=True)  # Unlike parquet, Arrow is used as it lies in the file.
        arrays = {name: batch[name] for name in columns if name in batch.schema.names}
        for name, _, field in (name.rpartition(".") for name in columns if name not in arrays):
            arrays[name] = pyarrow.StructArray.from_arrays([batch[name].field(field)], [field])
        yield from pyarrow.table(arrays).to_batches(rows)


@contextmanager
def _open(source: LabelFile) -> Iterator[_File]:
    import pyarrow  # Slow to import.
    from pyarrow import parquet

    file = source.file
    if not file.stamp:
        raise InputError(f"Cannot read {source.title}: no such file.")
    try:
        if archives.is_packed(file):
            blob = pyarrow.memory_map(file.location).read_buffer()
            stream = pyarrow.BufferReader(blob.slice(file.offset, file.size))
        else:
            stream = open_file(file)
        with stream:
            if _kind(source) == "Arrow":
                # Arrow's file format is its stream format, with a signature before it.
                stream.seek(8 if stream.read(6) == b"ARROW1" else 0)
                reader = pyarrow.ipc.open_stream(stream)
                yield _File(reader.schema, partial(_arrow_batches, source, reader))
            else:
                # With a buffer and no reading ahead, pyarrow holds one page, and not a row group.
                reader = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                yield _File(reader.schema_arrow, partial(_parquet_batches, source, reader))
    except InputError:
        raise
    except (
        pyarrow.ArrowException,
        UnreadableFileError,
        OSError,
        ValueError,
        OverflowError,
    ) as error:
        raise InputError(f"Cannot read {source.title} as {_kind(source)}: {error}") from None
