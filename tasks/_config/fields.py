"""The base class of the parameter models, and the fields that several of them share."""

import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator


class Parameters(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @field_validator("group_by", check_fields=False)
    @classmethod
    def _check_capture_group(cls, pattern: str | None) -> str | None:
        if not pattern:
            return None
        try:
            compiled = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a regular expression ({error})") from None
        if not compiled.groups:
            raise ValueError("put the part that names the object in parentheses")
        return pattern

    @field_validator("include", "exclude", "images", mode="before", check_fields=False)
    @classmethod
    def _wrap_string_in_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


Dataset = Annotated[
    str,
    Field(
        description="cifar10, cifar100, fashion-mnist, digits, or a folder, archive, CSV, "
        "https:// archive or s3:// prefix."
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
Model = Annotated[
    str | None,
    Field(description="NAME (its champion), NAME@alias, NAME/3, a models:/ URI or a model folder."),
]
TutorialWeights = Annotated[
    str | None,
    Field(description="Instead of a model: a state dict of the tutorial's network (cifar10.pth)."),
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
