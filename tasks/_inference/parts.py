"""Parts: Parquet files in the sidecar, each with the rows of one stretch of the listing.

A part's name says all that planning needs, so an unchanged one is never opened.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.rows import Row
from pixkiln.tasks._storage import store

RETRY, MIXED = "retry", "mixed"


class Part(NamedTuple):
    family: str
    """A digest of the model's name and `top_k`. Rows of another family are never reused."""
    stretch: str
    """A digest of the files' paths and stamps."""
    model: str
    """The key of the one model in it, or MIXED, or RETRY if a row should be tried again."""
    attempt: str

    @property
    def name(self) -> str:
        return "-".join(self) + ".parquet"


def list_parts(output: Output) -> list[Part]:
    """Of two for the same stretch, one with no row to try again comes last."""
    names = (name.removesuffix(".parquet").split("-") for name in store.names_in(output.parts))
    found = (Part(*pieces) for pieces in names if len(pieces) == len(Part._fields))
    return sorted(found, key=lambda part: part.model != RETRY)


def as_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Any:
    import pyarrow

    kinds = [pyarrow.float64() if name == "confidence" else pyarrow.string() for name in columns]
    cells = list(zip(*rows, strict=True)) or [()] * len(columns)
    return pyarrow.table(list(map(pyarrow.array, cells, kinds)), names=columns)


def write_part(output: Output, family: str, stretch: str, attempt: str, rows: list[Row]) -> None:
    from pyarrow import parquet

    models = {row.model for row in rows}
    model = models.pop() if len(models) == 1 else MIXED
    model = RETRY if any(row.status in ("retry", "refused") for row in rows) else model
    with store.writing(f"{output.parts}/{Part(family, stretch, model, attempt).name}") as draft:
        table = as_table(Row._fields, rows)
        parquet.write_table(table, draft, compression="zstd", write_page_checksum=True)


def read_part(output: Output, part: Part) -> list[Row] | None:
    """None if it is gone or damaged."""
    import pyarrow
    from pyarrow import parquet

    content = pyarrow.BufferReader(store.read(f"{output.parts}/{part.name}") or b"")
    try:
        table = parquet.ParquetFile(content, page_checksum_verification=True).read(
            use_threads=False
        )
    except (pyarrow.ArrowException, OSError):
        return None
    return list(map(Row, *(table[name].to_pylist() for name in Row._fields)))
