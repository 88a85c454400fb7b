"""An image in a JSON or CSV request. MLflow's server and pixkiln's own both read it here."""

import base64
import re

from ..errors import ImageError

WHAT_TO_SEND = "Send each image file as base64 text or a data URI, and not as pixels or an address."
# No image file is like this: even a plain-text PPM has white space among its first bytes.
_BASE64_FILE = re.compile(rb"[A-Za-z0-9+/]{8}[A-Za-z0-9+/=\r\n]*")
_DATA_URI_START = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def file_content(value: object) -> bytes:
    """From base64 text or a data URI. From Python, the file's own bytes will do too."""
    if not isinstance(value, (str, bytes, bytearray)):
        raise ImageError(f"not an image file. {WHAT_TO_SEND}")
    text = value.encode(errors="replace") if isinstance(value, str) else bytes(value)
    start = _DATA_URI_START.match(text)
    if not (start or isinstance(value, str) or _BASE64_FILE.fullmatch(text)):
        return text
    digits = text[start.end() if start else 0 :].translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ImageError(f"not base64. {WHAT_TO_SEND}") from None
