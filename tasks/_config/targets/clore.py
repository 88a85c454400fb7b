"""A server that is rented from Clore.ai for one job."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.targets.base import Line, ShellTarget

RUN_KEYS = {"gpu_type", "max_price", "budget", "spot"}
"""The keys that are also parameters of a run."""


class CloreTarget(ShellTarget):
    kind: Literal["clore"] = "clore"
    gpu_type: Line | None = None
    """Words of the GPU's name, such as `RTX 4090`, unless the run says."""
    gpus: int = Field(default=1, ge=0)
    """GPUs to train on. A server with more is taken if it is cheaper."""
    gpu_memory_gb: float = Field(default=0, ge=0)
    """The least memory of each GPU."""
    min_reliability: float = Field(default=0.9, ge=0, le=1)
    """The least share of the time that the server has been up."""
    min_cuda: float = Field(default=12.0, ge=0)
    """The oldest driver that runs the image."""
    max_price: float | None = Field(default=None, gt=0)
    """US dollars an hour for the server, fees included. A run may ask for less, but not more."""
    budget: float | None = Field(default=None, gt=0)
    """US dollars for one job, unless the run says."""
    max_budget: float | None = Field(default=None, gt=0)
    """The largest budget that a run may ask for."""
    spot: bool = False
    """Bid the lowest spot price, unless the run says."""
    currency: Literal["USD-Blockchain", "CLORE-Blockchain", "bitcoin"] = "USD-Blockchain"
    """The wallet that pays."""
    image: Line = "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-devel"
    """A public image with torch and torchvision."""
    python: Line = "/opt/conda/bin/python"
    """The image's interpreter. A login by SSH does not get the image's PATH."""
    start_seconds: float = Field(default=900, gt=0)
    """How long a new server has to pull the image and answer by SSH."""
    lost_seconds: float = Field(default=120, gt=0)
    """A server that has not answered for so long is given up."""
    reattach_seconds: float = Field(default=300, ge=5)
    """A rental that no flow has followed for so long is ended."""
    reserve_seconds: float = Field(default=120, ge=10)
    """The part of the budget that is kept for a last checkpoint, its download and the cancel."""
    order_seconds: float = Field(default=300, ge=1)
    """How long to look for an order whose request got no answer."""
    api_url: str = Field(
        default="https://api.clore.ai/v1", pattern=r"^(https://|http://127\.0\.0\.1[:/])\S+$"
    )
    """Where the key is sent."""

    @model_validator(mode="after")
    def _no_price_of_its_own(self) -> Self:
        if self.price_per_hour is not None:
            raise ValueError("Clore sets the price. To limit it, give max_price.")
        return self

    def for_run(self, name: str, overrides: dict[str, Any]) -> Self:
        """With a run's own values for `RUN_KEYS`, which must keep within the site's caps."""
        target = self.model_copy(update=overrides)
        for key, cap in (("max_price", self.max_price), ("budget", self.max_budget)):
            if cap and (value := getattr(target, key) or 0) > cap:
                raise InputError(f"{key} is {value:g}, but pixkiln.toml allows {cap:g} at most.")
        return target
