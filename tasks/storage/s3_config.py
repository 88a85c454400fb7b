"""The S3 settings that pixkiln supplies, each only where the user's AWS configuration is silent."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from botocore.exceptions import BotoCoreError
from botocore.session import Session

_AMAZON_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")
_DEFAULT_ATTEMPTS = 7


def client_defaults() -> dict[str, Any]:
    """Arguments for botocore's `Config`, which would win over the user's variables and profile."""
    profile = _read_profile()
    retries: dict[str, Any] = {}
    if not _is_set("retry_mode", profile):
        retries["mode"] = "standard"
    if not _is_set("max_attempts", profile):
        retries["total_max_attempts"] = _DEFAULT_ATTEMPTS
    defaults: dict[str, Any] = {"retries": retries, **checksum_defaults()}
    # Amazon's other tools read AWS_REGION, and EKS and Lambda set it, but boto3 ignores it.
    if os.environ.get("AWS_REGION") and not os.environ.get("AWS_DEFAULT_REGION"):
        defaults["region_name"] = os.environ["AWS_REGION"]
    return defaults


def checksum_defaults(endpoint: str | None = None) -> dict[str, str]:
    """Turn optional checksums off for an S3-compatible store, since many of those refuse them.

    They stay on for Amazon's own S3, where a bucket with Object Lock needs them.
    """
    profile = _read_profile()
    if is_amazon(endpoint or _configured_endpoint(profile)):
        return {}
    return {name: "when_required" for name in _CHECKSUM_SETTINGS if not _is_set(name, profile)}


def is_amazon(endpoint: str | None) -> bool:
    return not endpoint or (urlsplit(endpoint).hostname or "").endswith(_AMAZON_DOMAINS)


def accepts_charges() -> bool:
    """Whether the user agrees to pay for requests to Requester Pays buckets."""
    return os.environ.get("AWS_REQUEST_PAYER", "").lower() in ("requester", "true")


def _is_set(name: str, profile: Mapping[str, Any]) -> bool:
    return f"AWS_{name.upper()}" in os.environ or name in profile


def _configured_endpoint(profile: Mapping[str, Any]) -> str | None:
    from_variables = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return from_variables or profile.get("endpoint_url")


def _read_profile() -> dict[str, Any]:
    """The user's profile, with the S3 endpoint of its `services` section if it has one."""
    with suppress(BotoCoreError):  # Creating a client reports a missing or damaged profile.
        session = Session()
        profile = dict(session.get_scoped_config())
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        return profile | dict(services.get("s3", {}))
    return {}
