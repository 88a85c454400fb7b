"""The boto3 client, presigned links, and messages for boto3's errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    HTTPClientError,
    IncompleteReadError,
    NoCredentialsError,
)
from botocore.exceptions import ConnectionError as NoConnectionError
from s3transfer.exceptions import S3DownloadFailedError

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.storage.base import RefusedError, UnreadableFileError
from pixkiln.tasks.storage.s3_config import accepts_charges, client_defaults, is_amazon

# The answer to a HEAD request has no body, so its code is the bare HTTP status.
_GONE_CODES = {"NoSuchKey", "404", "PreconditionFailed", "412"}
_DENIED_CODES = {"AccessDenied", "403"}
_PRESIGNED_URL_SECONDS = 7 * 86400  # The longest that S3 allows.


class DeniedError(RefusedError):
    """S3 denied a request. It does so for a missing key too, unless the bucket may be listed."""


class BusyError(RefusedError):
    """S3 throttled or failed a request, and each of its retries."""


def client() -> Any:
    """A client for the user's AWS configuration. Without credentials it reads public buckets."""
    return _cached_client(_aws_variables())


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def presign(uri: str, *, put: bool, endpoint: str | None) -> str:
    """A URL with which anyone can download the object, or upload it if `put` is set."""
    bucket, key = split_uri(uri)
    method = "put_object" if put else "get_object"
    arguments = {"Bucket": bucket, "Key": key}
    with translate_errors(uri, "share"):
        signer = _presigning_client(_aws_variables(), bucket, endpoint)
        return str(signer.generate_presigned_url(method, arguments, _PRESIGNED_URL_SECONDS))


@contextmanager
def translate_errors(uri: str, verb: str = "read") -> Iterator[None]:
    """Turn boto3's exceptions into pixkiln's, with a message that names the object."""
    try:
        yield
    except S3DownloadFailedError:
        raise UnreadableFileError("changed while it was being downloaded") from None
    except (ClientError, BotoCoreError, Boto3Error) as error:
        raise _explain(_cause_of(error), uri, verb) from None


def _aws_variables() -> frozenset[tuple[str, str]]:
    """These are part of each cache key below, so that changing one gives a new client."""
    return frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))


@cache
def _cached_client(_variables: object) -> Any:
    session = boto3.Session()
    # With credentials, boto3 must choose the signature: a directory bucket has one of its own.
    signing = {} if session.get_credentials() else {"signature_version": UNSIGNED}
    try:
        config = Config(max_pool_connections=64, connect_timeout=10, **client_defaults(), **signing)
        new_client = session.client("s3", config=config)
    except ValueError as error:
        raise InputError(f"An AWS_* variable or the AWS profile has a bad value: {error}") from None
    if accepts_charges():
        new_client.meta.events.register("before-call.s3", _add_payer_header)
    return new_client


def _add_payer_header(params: dict[str, Any], **_: object) -> None:
    params["headers"]["x-amz-request-payer"] = "requester"


def _is_anonymous() -> bool:
    return client().meta.config.signature_version is UNSIGNED


@cache
def _presigning_client(_variables: object, bucket: str, endpoint: str | None) -> Any:
    """boto3 redirects a request to its bucket's region, but a link must name that region itself."""
    if _is_anonymous():
        raise NoCredentialsError
    endpoint_in_use = endpoint or client().meta.endpoint_url
    options = dict(client().meta.config.s3 or {})
    if is_amazon(endpoint_in_use):  # Otherwise the link has the global host, which may redirect.
        options.setdefault("addressing_style", "virtual")
    # By default a link has the old signature, or for a directory bucket a five-minute session.
    config = Config(signature_version="s3v4", s3=options)
    return boto3.Session().client(
        "s3", _bucket_region(bucket), endpoint_url=endpoint, config=config
    )


def _bucket_region(bucket: str) -> str:
    try:
        response = client().head_bucket(Bucket=bucket)
    except ClientError as error:  # S3 names the region even when it denies the request.
        response = error.response
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    return str(headers.get("x-amz-bucket-region") or client().meta.region_name)


def _cause_of(error: Exception) -> BaseException:
    """A managed upload or download wraps the error that stopped it."""
    if not isinstance(error, Boto3Error):
        return error
    last_error: BaseException | None = getattr(error, "last_exception", None)
    return last_error or error.__context__ or error


def _explain(error: BaseException, uri: str, verb: str) -> Exception:
    failure = f"Cannot {verb} {uri}:"
    if isinstance(error, ClientError):
        return _explain_answer(error, uri, failure)
    detail = str(error).rstrip(".")
    if isinstance(error, NoConnectionError):
        return PixkilnError(f"{failure} {detail}. Check the network and AWS_ENDPOINT_URL.")
    if isinstance(error, HTTPClientError | IncompleteReadError | OSError):
        return PixkilnError(f"{failure} the connection broke at every attempt ({detail}).")
    return PixkilnError(f"{failure} {detail}. Check the AWS_* variables.")


def _explain_answer(error: ClientError, uri: str, failure: str) -> Exception:
    code = error.response["Error"].get("Code", "")
    message = (error.response["Error"].get("Message") or "").rstrip(".")
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    answer = f"{code}: {message}" if message else code
    if code in _GONE_CODES:
        return UnreadableFileError(f"gone or changed since it was listed ({code})")
    if code == "NoSuchBucket":
        bucket, _ = split_uri(uri)
        return InputError(f'{failure} there is no bucket "{bucket}".')
    if code == "InvalidObjectState":
        return RefusedError(f"{failure} it is archived, as in Glacier. Restore it first.")
    if code in _DENIED_CODES:
        return DeniedError(f"{failure} access is denied ({answer}). {_advice_on_denial()}")
    if status >= 500 or status == 429:
        return BusyError(f"{failure} the store is busy or failing ({answer}). Try again later.")
    if "Object Lock" in message:
        remedy = "Set AWS_REQUEST_CHECKSUM_CALCULATION=when_supported."
        return PixkilnError(f"{failure} {answer}. {remedy}")
    return PixkilnError(f"{failure} {answer}. Check the AWS_* variables.")


def _advice_on_denial() -> str:
    if _is_anonymous():
        return "No credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret."
    advice = "Check the AWS_* credentials and their rights."
    if not accepts_charges():
        advice += " A Requester Pays bucket needs AWS_REQUEST_PAYER=requester."
    return advice
