"""The base class of the parameter models, and the fields that several of them share."""

import math
import os
import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, WithJsonSchema, field_validator

_LIST_FIELDS = ("include", "exclude", "images", "label_column", "extra_dataset")
_SPACES_MATTER = (
    *("include", "exclude", "group_by", "label_from"),
    *("path_column", "label_column", "split_column", "label_separator"),
)

PATTERN_WORDS: dict[str, str] = {}
"""What to give, for each pattern of a parameter. Errors and forms say it in the pattern's place."""


def matching(pattern: str, words: str) -> Any:
    """The constraint that all of a text matches `pattern`, which `words` describe."""
    PATTERN_WORDS[f"^{pattern}$"] = words
    return Field(pattern=f"^{pattern}$")


def _trimmed(value: object, *, keep_spaces: bool) -> object:
    if isinstance(value, list):
        return [_trimmed(item, keep_spaces=keep_spaces) for item in value]
    if not isinstance(value, str) or value == value.strip():
        return value
    line = value.strip("\r\n")
    if keep_spaces:
        return line or value
    return line if os.path.lexists(line) else value.strip()


class Parameters(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _trim(cls, value: object, info: ValidationInfo) -> object:
        """Pasting adds spaces, and in a form the Enter key adds a line break."""
        return _trimmed(value, keep_spaces=info.field_name in _SPACES_MATTER)

    @field_validator("group_by", "label_from", check_fields=False)
    @classmethod
    def _check_capture_group(cls, pattern: str | None) -> str | None:
        if not pattern:
            return None
        try:
            compiled = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression ({error})") from None
        if not compiled.groups:
            raise ValueError(
                "it needs a capture group: put the part that names the object or the class in "
                "parentheses"
            )
        return pattern

    @field_validator("encoding", check_fields=False)
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        if not encoding:
            return None
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError("not a text encoding, such as utf-8, cp1251 or cp932") from None
        return encoding

    @field_validator("value_range", check_fields=False)
    @classmethod
    def _check_order(cls, ends: tuple[float, float] | None) -> tuple[float, float] | None:
        if ends and not 0 < ends[1] - ends[0] < math.inf:
            raise ValueError("give the lower value first, and then a higher one")
        return ends

    @field_validator(*_LIST_FIELDS, mode="before", check_fields=False)
    @classmethod
    def _wrap_string_in_list(cls, value: object) -> object:
        return [value] if isinstance(value, str | int) else value


Dataset = Annotated[
    str,
    Field(
        description="A built-in dataset (cifar10, cifar100, fashion-mnist, digits), or your "
        "own folder, archive, label table or labelling tool's export. Give a "
        "local path or an s3:// address. An archive can also be at https://."
    ),
]
Include = Annotated[
    list[str] | None,
    Field(description="Use only files whose relative path matches one of these globs."),
]
Exclude = Annotated[
    list[str] | None,
    Field(description="Ignore files whose relative path matches one of these globs."),
]
GroupBy = Annotated[
    str | None,
    Field(
        description="A regular expression over the relative path. Images with the same first "
        "capture group stay in the same split, which prevents data leakage."
    ),
]
MaxSkipped = Annotated[
    float,
    Field(
        ge=0,
        le=1,
        description="Fail if more than this fraction of the files is unusable, overall or in any "
        "one class.",
    ),
]
PathColumn = Annotated[
    str | None,
    Field(
        description="The label table's column of image paths or ids: its name, or its position "
        "counted from 1."
    ),
]
LabelColumn = Annotated[
    list[str] | None,
    Field(
        description="The label table's column of labels: its name, or its position counted "
        "from 1. If you give several, each is one class and holds 0 or 1."
    ),
]
SplitColumn = Annotated[
    str | None,
    Field(
        description="The label table's column that holds the split, or none. Add =VALUE to say "
        "which rows are test images, as in fold=0, or partition=2,val:1 with validation images."
    ),
]
ImageFolder = Annotated[
    str | None,
    Field(description="Where a table's images are. By default, in or below the table's folder."),
]
LabelSeparator = Annotated[
    str | None,
    Field(description="The text between several labels in one cell, such as | or a space."),
]
MultiLabel = Annotated[
    bool | None,
    Field(
        description="Multi-label classification: an image can have any number of labels, "
        "including none. By default this is detected from the labels."
    ),
]
MergeLabels = Annotated[
    bool | None,
    Field(
        description="Whether labels that differ only in case, spaces or the form of a number are "
        "one class. By default they are, unless that is doubtful or the model has both."
    ),
]
LabelFrom = Annotated[
    str | None,
    Field(
        description="A regular expression over the relative path. Its first capture group is the "
        "label."
    ),
]
ExtraDataset = Annotated[
    list[str] | None,
    Field(
        description="More labelled images, such as a table of corrections. If an image is in "
        "several datasets, its last label is used. No image moves to another "
        "split."
    ),
]
Encoding = Annotated[
    str | None,
    Field(
        description="The text encoding of a table and of the names in a zip file, such as cp1251."
    ),
]
# A form shows a list of numbers better than the schema of a tuple.
_TWO_NUMBERS = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
ValueRange = Annotated[
    Annotated[tuple[float, float], WithJsonSchema(_TWO_NUMBERS)] | None,
    Field(
        description="LOW HIGH: the pixel values that become black and white, for images with "
        "more than 8 bits per channel. By default they are computed from the "
        "training images, and stored in the model."
    ),
]
Model = Annotated[
    str | None,
    Field(description="NAME (its champion), NAME@alias, NAME/3, a models:/ URI or a model folder."),
]
TutorialWeights = Annotated[
    str | None,
    Field(
        description="Instead of a model: a state dict of simple_cnn, such as the cifar10.pth that "
        "Crusoe's PyTorch tutorial saves."
    ),
]
MaxPrice = Annotated[
    Annotated[float, Field(gt=0)] | None,
    Field(description="On Clore: the server's maximum price in US dollars an hour, fees included."),
]
GpuType = Annotated[
    str | None,
    Field(description="On Clore: words that the GPU's name must contain, such as RTX 4090."),
]
Spot = Annotated[
    bool | None,
    Field(description="On Clore: bid on the spot market, where others can outbid you."),
]
