"""From the files of a request to their predictions, within the queue's limits, and the metrics."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from http import HTTPStatus
from typing import Self

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException

from pixkiln.model_zoo.cpu import keep_freed_memory
from pixkiln.model_zoo.model.classifier import Prediction
from pixkiln.tasks.config.settings import ServeSettings
from pixkiln.tasks.runtime.helpers import Crash, helper_pool
from pixkiln.tasks.runtime.machine import cores
from pixkiln.tasks.serving.batching import Batcher, Work
from pixkiln.tasks.serving.decoding import Failure, as_failure, decode
from pixkiln.tasks.serving.following import ServedModel, served_models
from pixkiln.tasks.serving.versions import LoadedVersion

_MAX_DECODERS = 16
_DECODE_BATCH_SIZE = 16
_MAX_SCORING_THREADS = 4
"""Further cores go to each of these batches, so that a lone image is answered sooner."""


def busy(reason: str) -> HTTPException:
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, reason, {"Retry-After": "1"})


class Metrics(Collector):
    """No label takes its value from a client, so the number of series is bounded."""

    def __init__(self, models: Mapping[str, ServedModel]) -> None:
        self._models = models
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "pixkiln_requests", "Requests to predict.", ["model", "status"], registry=registry
        )
        self.seconds = Histogram(
            "pixkiln_request_seconds", "Time to answer a request.", ["model"], registry=registry
        )
        self.images = Counter(
            "pixkiln_images", "Images, by their decision.", ["model", "outcome"], registry=registry
        )
        self.queued = Gauge(
            "pixkiln_queued_images", "Images that wait or are being scored.", registry=registry
        )

    def collect(self) -> Iterable[GaugeMetricFamily]:
        versions = GaugeMetricFamily(
            "pixkiln_model_info", "The version in use.", labels=["model", "version"]
        )
        problems = GaugeMetricFamily(
            "pixkiln_model_problem", "1 while /health shows a problem.", labels=["model"]
        )
        for name, model in self._models.items():
            if current := model.current:
                versions.add_metric([name, current.version], 1)
            problems.add_metric([name], model.problem is not None)
        return versions, problems


class Service:
    """Images are decoded in helper processes, so that a codec's crash costs one image."""

    def __init__(self, limits: ServeSettings) -> None:
        self.limits = limits
        self.models: dict[str, ServedModel] = {}
        self.metrics = Metrics(self.models)
        self.metrics.queued.set_function(lambda: self._queued_images)
        self._queued_images = 0
        self._queued_bytes = 0

    @contextmanager
    def running(self, references: Sequence[str], awaited: Sequence[str] = ()) -> Iterator[Self]:
        """The helpers start while the models load."""
        decoders = min(cores(), _MAX_DECODERS)
        scorers = min(cores(), _MAX_SCORING_THREADS)
        keep_freed_memory(unlimited=False)
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, torch.get_num_threads() // scorers))
            decode_batch = stack.enter_context(helper_pool(decode, decoders))
            self._decode = Work(decode_batch, _DECODE_BATCH_SIZE, spreads=True)
            self._decoding = stack.enter_context(closing(Batcher(decoders)))
            self._scoring = stack.enter_context(closing(Batcher(scorers)))
            self.models.update(stack.enter_context(served_models(references, awaited)))
            yield self

    def reserve_bytes(self, count: int) -> None:
        """Make room for a part of a request's body. A negative count gives it back."""
        limit_mb = max(self.limits.queue_mb, self.limits.request_mb)
        if count > 0 and self._queued_bytes + count > limit_mb * 2**20:
            raise busy(f"The queue is full (serve.queue_mb = {self.limits.queue_mb:g}). Try again.")
        self._queued_bytes += count

    def check_room(self, images: int) -> None:
        limit = self.limits.queue_images
        if images > limit:
            raise HTTPException(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The request has over {limit} images (serve.queue_images). Send fewer at a time.",
            )
        if self._queued_images + images > limit:
            raise busy(f"The queue is full (serve.queue_images = {limit}). Try again.")

    async def predict(
        self, version: LoadedVersion, images: list[bytes | Failure], top_k: int
    ) -> list[Prediction | Failure]:
        self.check_room(len(images))
        self._queued_images += len(images)
        try:
            files = [(image, version.preprocessing) for image in images if isinstance(image, bytes)]
            results = iter(await self._decoding.map(self._decode, files))
            decoded = [next(results) if isinstance(image, bytes) else image for image in images]
            pixels = [(image, top_k) for image in decoded if isinstance(image, bytes)]
            score = Work(version.score, version.batch_size, spreads=not version.is_quick)
            scored = iter(await self._scoring.map(score, pixels))
        finally:
            self._queued_images -= len(images)
        failures = (as_failure(each) if isinstance(each, Crash) else each for each in decoded)
        return [each if isinstance(each, Failure) else next(scored) for each in failures]
