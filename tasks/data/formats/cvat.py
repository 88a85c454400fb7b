"""The reader for `annotations.xml` of the export "CVAT for images 1.1"."""

import io
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats.records import (
    LabelFile,
    Labels,
    NoLabelsError,
    Row,
    label_set,
    split_named,
)
from pixkiln.tasks.data.manifest import UNTAGGED


def read_annotations(source: LabelFile) -> Labels:
    rows = []
    is_project = False
    for element in _elements(source):
        if element.tag == "project":
            is_project = True
        elif element.tag == "image" and element.get("name"):
            rows.append(_row(element, is_project))
            element.clear()
    if not any(row.labels for row in rows):
        raise NoLabelsError(
            f'{source.title} has no <image> with a <tag>. Export it as "CVAT for images 1.1". '
            "Boxes and other shapes give no labels."
        )
    source.findings.notes.append(f"{source.title}: the labels are the images' tags.")
    return Labels(format="CVAT for images 1.1", rows=rows, image_folder="images", is_export=True)


def _elements(source: LabelFile) -> Iterator[Element]:
    """An XML file names its own encoding, unless the user does."""
    stream = (
        io.StringIO(source.read_text())
        if source.spec.encoding
        else io.BytesIO(source.read_bytes().lstrip())
    )
    try:
        for _, element in iterparse(stream):
            yield element
    except DefusedXmlException:
        raise InputError(
            f"{source.title} defines XML entities, which can expand without limit. Remove them."
        ) from None
    except (ParseError, LookupError, ValueError) as error:
        raise InputError(
            f"{source.title} is not valid XML ({error}). If it was saved in another encoding than "
            "it declares, give --encoding."
        ) from None


def _row(image: Element, is_project: bool) -> Row:
    name = image.attrib["name"].strip()
    subset = image.get("subset", "").strip()
    labels = label_set(*(tag.get("label", "").strip() for tag in image.findall("tag")))
    return Row(
        path=f"{subset}/{name}" if is_project and subset else name,
        labels=labels,
        split=split_named(subset),
        problem=None if labels else UNTAGGED,
    )
