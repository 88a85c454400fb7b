"""The model that a run belongs to, when the user has not named one.

A name is not the user's if it comes from the dataset's file name, or from a deployment that stores
it for another dataset. Such a name is used only if it is free, or if its model is this dataset's:
it was trained on the same place, or on mostly the same images.
"""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.data.decoding import content_digest, decode_files
from pixkiln.tasks.data.formats.fetch import absolute_dataset, default_name, fetch_source
from pixkiln.tasks.data.manifest import Entry, class_names, used
from pixkiln.tasks.data.reading import read_dataset
from pixkiln.tasks.data.spelling import spelling_key
from pixkiln.tasks.registry.address import without_credentials
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.state_dicts import CIFAR10_CLASSES
from pixkiln.tasks.registry.version import (
    NAMED_AFTER_TAG,
    PLACE_TAG,
    WEIGHTS_TAG,
    ListedVersion,
    ModelVersion,
)
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.storage.base import redact_url
from pixkiln.tasks.storage.downloads import split_checksum

_CIFAR10 = "cifar10"
"""The name of both the built-in dataset and its model."""
_CIFAR_DEPLOYMENT = "cifar"
_SAMPLED_IMAGES = 400
_MAX_STEM_LENGTH = 60
_MAX_PREFIX_LENGTH = 30

Deployment = tuple[str, Mapping[str, Any]]
"""A deployment's name, and the parameters that it stores."""


def dataset_subject(dataset: str) -> str:
    """What a run's name says of its dataset."""
    with suppress(InputError):  # The run's first step reports a bad dataset.
        return default_name(dataset)
    return ""


def dataset_place(dataset: str, include: list[str] | str | None = None) -> str:
    """Equal for two runs that read the same files, whatever those hold by now."""
    globs = [include] if isinstance(include, str) else include or []
    return fingerprint(_location(dataset), sorted(globs))[:32]


def _location(dataset: str) -> str:
    with suppress(InputError):  # A deployment may store a relative path.
        dataset = absolute_dataset(dataset)
    return without_credentials(split_checksum(dataset).location).rstrip("/")


class NameFinder:
    """Finds the name for one run's model. It reads images only where the place cannot tell."""

    def __init__(
        self, params: TrainParameters, settings: Settings, deployment: Deployment | None
    ) -> None:
        self._params = params
        self._settings = settings
        self._registry = Registry(settings.jobs.outage_seconds)
        self._place = dataset_place(params.dataset, params.include)
        self._deployment, self._stored = deployment or ("", {})
        self.file_name = default_name(params.dataset)
        self.was_free = False
        """Whether the name that was found last had no model."""

    @property
    def is_given(self) -> bool:
        """Whether the user chose `name` for this dataset."""
        name = self._params.name
        if not name or name != self._stored.get("name"):
            return bool(name)
        if self._is_cifar_default:  # Nobody chose that one, even if its dataset was edited.
            return self._params.dataset == _CIFAR10
        return self._stored_place == self._place

    def find(self) -> str:
        """The name of this dataset's model, or else a name that has no model."""
        name = self._find()
        self.was_free = not self._registry.list_versions(name)
        return name

    def tags(self, name: str) -> dict[str, str]:
        """What a version needs, for a later run on this dataset to find its model."""
        return {} if name == self._params.name else {NAMED_AFTER_TAG: self.file_name}

    def _find(self) -> str:
        inherited = self._params.name
        if inherited and self._may_inherit(inherited):
            return inherited
        stem = self.file_name[:_MAX_STEM_LENGTH]
        names = [
            name for name in self._registry.model_names() if stem in name and name != inherited
        ]
        relatives = {}
        for name in sorted(names, key=lambda name: name != self.file_name):
            versions = self._registry.list_versions(name)
            was_named_so = any(v.tags.get(NAMED_AFTER_TAG) == self.file_name for v in versions)
            if name == self.file_name or was_named_so:
                relatives[name] = _witnesses(versions)
        for matches in (self._has_same_place, self._has_same_images):
            for name, witnesses in relatives.items():
                if matches(witnesses):
                    return name
        new_names = (name for name in self._new_names() if name != inherited)
        return next(name for name in new_names if not self._registry.list_versions(name))

    def _may_inherit(self, name: str) -> bool:
        versions = self._registry.list_versions(name)
        if not versions:
            if self._is_cifar_default:
                return class_names(self._images) == set(CIFAR10_CLASSES)
            return self._stored_place is None
        # Even if another dataset has taken the champion, the name is for the deployment's own.
        own = [v for v in versions if v.tags.get(PLACE_TAG, "") == self._stored_place]
        witnesses: list[ModelVersion] = [own[0]] if own else _witnesses(versions)
        return self._has_same_place(witnesses) or self._has_same_images(witnesses)

    @property
    def _is_cifar_default(self) -> bool:
        """A copy of train/cifar under another name is recognised by its dataset."""
        is_cifar = self._deployment == _CIFAR_DEPLOYMENT or self._stored.get("dataset") == _CIFAR10
        return is_cifar and self._stored.get("name") == _CIFAR10

    @cached_property
    def _stored_place(self) -> str | None:
        dataset = _CIFAR10 if self._is_cifar_default else self._stored.get("dataset")
        return dataset_place(str(dataset), self._stored.get("include")) if dataset else None

    def _new_names(self) -> Iterator[str]:
        """For a/images: images, a-images, a-images-2 and so on."""
        yield self.file_name
        name = self.file_name[:_MAX_STEM_LENGTH]
        parent = PurePosixPath(redact_url(_location(self._params.dataset))).parent.name
        if parent:
            name = f"{default_name('/' + parent)[:_MAX_PREFIX_LENGTH]}-{name}"
            yield name
        yield from (f"{name}-{number}" for number in itertools.count(2))

    def _has_same_place(self, witnesses: list[ModelVersion]) -> bool:
        """Only the latest place counts. Other images may have moved into an earlier one."""
        if not witnesses:
            return False
        version = witnesses[0]
        if PLACE_TAG in version.tags:
            return version.tags[PLACE_TAG] == self._place
        title = self._registry.card(version).provenance.get("dataset")
        return bool(title and dataset_place(title) == self._place)

    def _has_same_images(self, witnesses: list[ModelVersion]) -> bool:
        return any(self._is_mostly(self._registry.manifest(v)) for v in witnesses)

    def _is_mostly(self, earlier: list[Entry]) -> bool:
        """Whether the two share a class, and over half of the smaller one's images.

        A large dataset is sampled, and the more it has grown, the larger the sample.
        """
        images = self._images
        digests = {entry.digest for entry in earlier if entry.digest}
        classes, before = (set(map(spelling_key, class_names(each))) for each in (images, earlier))
        if not (images and digests) or (classes and classes.isdisjoint(before)):
            return False
        smaller = min(len(images), len(digests))
        count = min(len(images), math.ceil(_SAMPLED_IMAGES * len(images) / smaller))
        files = [entry.file for entry in random.Random(0).sample(images, count)]
        found = decode_files(files, content_digest, self._settings.limits)
        shared = sum(isinstance(digest, bytes) and digest in digests for digest in found)
        return shared / count * len(images) > smaller / 2

    @cached_property
    def _images(self) -> list[Entry]:
        """Without the extra datasets, which unrelated datasets may have in common."""
        source = fetch_source(self._params.dataset, self._settings)
        spec = self._params.dataset_spec().model_copy(update={"merge_labels": False})
        normal_class = self._params.normal_class
        main, *_ = read_dataset(source, spec, self._settings.limits, normal_class=normal_class)
        # The labels may all be in an extra dataset.
        return used(main.entries) or [entry for entry in main.entries if entry.is_unlabelled]


def _witnesses(versions: list[ListedVersion]) -> list[ModelVersion]:
    """The versions that show which dataset a model is for, the newer one first.

    These are the champion, and the last later version that was found to have its dataset. Any
    other version may come from other data that was given this name.
    """
    versions = [v for v in versions if WEIGHTS_TAG in v.tags]
    if not versions:
        return []
    champion = next((v for v in versions if "champion" in v.aliases), versions[-1])
    later = [v for v in versions if v.number > champion.number and NAMED_AFTER_TAG in v.tags]
    return [*later[:1], champion]
