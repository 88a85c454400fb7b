"""A server that is rented from Clore.ai for one job."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.targets.base import ShellTarget, SingleLine

RUN_KEYS = {"gpu_type", "max_price", "budget", "spot"}
"""The settings that a run's parameters can override."""


class CloreTarget(ShellTarget):
    kind: Literal["clore"] = "clore"
    gpu_type: SingleLine | None = None
    """Words that the GPU's name must contain, such as `RTX 4090`. A run can override it."""
    gpus: int = Field(default=1, ge=0)
    """Number of GPUs to train on. A server with more is rented if it is cheaper."""
    gpu_memory_gb: float = Field(default=0, ge=0)
    """Minimum memory of each GPU."""
    min_reliability: float = Field(default=0.9, ge=0, le=1)
    """Minimum uptime of the server, as a fraction."""
    min_cuda: float | None = Field(default=None, ge=0)
    """Minimum CUDA version of the server's driver. By default the version in the image's tag."""
    min_ram_gb: float = Field(default=7, ge=0)
    """Minimum main memory of the server. One that has 8 GB reports a little less."""
    max_price: float | None = Field(default=None, gt=0)
    """The server's maximum price in US dollars an hour, fees included. A run can only lower it."""
    budget: float | None = Field(default=None, gt=0)
    """Spending limit for one job, in US dollars. A run can override it."""
    max_budget: float | None = Field(default=None, gt=0)
    """The largest budget that a run may ask for."""
    spot: bool = False
    """Rent on the spot market, where another renter can outbid the job. A run can override it."""
    spot_premium: float = Field(default=0, ge=0)
    """Bid this fraction more than the minimum price or the highest other bid."""
    currency: Literal["USD-Blockchain", "CLORE-Blockchain", "bitcoin"] = "USD-Blockchain"
    """The wallet that pays."""
    image: SingleLine = "pytorch/pytorch:2.7.1-cuda12.8-cudnn9-devel"
    """A public container image with torch and torchvision."""
    image_gb: float = Field(default=9, ge=0)
    """The image's download size. The time to pull it counts toward an offer's likely cost."""
    expected_minutes: float = Field(default=20, gt=0)
    """Expected training time, used to rank offers by cost if the run has no time limit."""
    python: SingleLine = "/opt/conda/bin/python"
    """The image's Python interpreter. An SSH login does not get the image's PATH."""
    start_seconds: float = Field(default=900, gt=0)
    """How long a new server has to pull the image and accept SSH connections."""
    lost_seconds: float = Field(default=120, gt=0)
    """A server that has been unreachable for this long counts as lost."""
    reattach_seconds: float = Field(default=300, ge=5)
    """A rental that no flow run has monitored for this long is cancelled."""
    reserve_seconds: float = Field(default=120, ge=10)
    """Rental time reserved in the budget to save and download a last checkpoint, and to cancel."""
    order_seconds: float = Field(default=300, ge=1)
    """How long to look for an order whose request got no response."""
    api_url: str = Field(
        default="https://api.clore.ai/v1", pattern=r"^(https://|http://127\.0\.0\.1[:/])\S+$"
    )
    """The address of Clore's API, to which the API key is sent."""

    @model_validator(mode="after")
    def _reject_price_per_hour(self) -> Self:
        if self.price_per_hour is not None:
            raise ValueError("Clore sets the price. To limit it, give max_price.")
        return self

    def for_run(self, name: str, overrides: dict[str, Any]) -> Self:
        """Apply a run's values for `RUN_KEYS`, which must stay within the site's limits."""
        target = self.model_copy(update=overrides)
        _check_limit("max_price", target.max_price, self.max_price)
        _check_limit("budget", target.budget, self.max_budget)
        return target


def _check_limit(key: str, value: float | None, limit: float | None) -> None:
    if value and limit and value > limit:
        raise InputError(f"{key} is {value:g}, but pixkiln.toml allows {limit:g} at most.")
