"""A registered version as a plain record, which costs no import of mlflow."""

from dataclasses import dataclass

from pixkiln.tasks._home import fingerprint

WEIGHTS_TAG = "pixkiln.weights_sha256"


@dataclass(frozen=True, kw_only=True)
class Version:
    """A registered version of a model."""

    name: str
    number: int
    run_id: str
    tags: dict[str, str]

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @property
    def cache_key(self) -> str:
        return fingerprint(self.run_id, self.tags.get(WEIGHTS_TAG))
