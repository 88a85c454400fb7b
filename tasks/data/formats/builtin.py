"""The built-in datasets: where their files are published, and their checksums."""

from pathlib import Path

from pixkiln.tasks.config.settings import DatasetSettings, Settings
from pixkiln.tasks.data.formats.official import FASHION_FILES
from pixkiln.tasks.storage.downloads import Remote, fetch

BUILT_IN = ("cifar10", "cifar100", "fashion-mnist", "digits")

_CIFAR_MIRRORS = ["https://www.cs.toronto.edu/~kriz", "https://cave.cs.toronto.edu/kriz"]
_MIRRORS = {
    "cifar10": _CIFAR_MIRRORS,
    "cifar100": _CIFAR_MIRRORS,
    "fashion-mnist": [
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    ],
}
_FASHION_MD5 = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
# For each file that a dataset needs, the name and MD5 of each published version. Any one will do.
_FILES = {
    "cifar10": [
        {
            "cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530",
            "cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a",
        }
    ],
    "cifar100": [
        {
            "cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8",
            "cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85",
        }
    ],
    "fashion-mnist": [{name: md5} for name, md5 in zip(FASHION_FILES, _FASHION_MD5, strict=True)],
}


def remotes(dataset: str, settings: Settings) -> list[list[Remote]]:
    """For each file of the dataset, the places to download it from, in the order to try them."""
    overrides = settings.datasets.get(dataset, DatasetSettings())  # type: ignore[call-overload]
    mirrors = overrides.mirrors or _MIRRORS[dataset]
    return [_file_remotes(versions, mirrors, overrides.checksums) for versions in _FILES[dataset]]


def _file_remotes(
    versions: dict[str, str], mirrors: list[str], checksums: dict[str, str]
) -> list[Remote]:
    candidates = []
    for mirror in mirrors:
        for name, md5 in versions.items():
            checksum = checksums.get(name, f"md5:{md5}")
            candidates.append(Remote(f"{mirror.rstrip('/')}/{name}", checksum))
    return candidates


def download(dataset: str, settings: Settings) -> list[Path]:
    """The cached path of each file of the dataset."""
    return [fetch(candidates) for candidates in remotes(dataset, settings)]
