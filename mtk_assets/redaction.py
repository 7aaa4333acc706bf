"""What mtk never stores or shows: the credentials in a URL, and characters that a terminal would obey."""

import hashlib
import logging
import re
from typing import Any

_LOGIN = re.compile(r'\b([a-z][a-z0-9+]{0,15})://([^/\s"?#:]*)(:[^/\s"]*)?@', re.IGNORECASE)
_QUERY = re.compile(r'(https?://[^"?\n]{0,2048})\?([^\s"\'<>\\#]*)', re.IGNORECASE)
_FILE_SUFFIX = re.compile(r"//.*/.*\.(?!php|as[hp]x?|jsp|cgi)\w{2,7}$", re.IGNORECASE)

# Servers name their signatures in too many ways to list, so a query's value is kept only if it is known to be harmless:
# it is very short, or its parameter is one of these. Any other value is replaced by its digest.
_SHORT_VALUE = re.compile(r".{0,5}[.,:;)]*")  # in a message, punctuation may follow the URL
_NAMES_A_FILE = re.compile(
    r".*id|v|version|generation|snapshot|rev(ision)?|ref|(file_?)?name|file|path|title|author|list|format", re.I
)
# These are dropped, so that a URL that is signed again has the same name.
_SIGNATURE = re.compile(
    r"(x-(amz|goog|oss|cos|obs|tos)-|q-).*|.*(signature|hmac|credential|passw|expir|access.?(key|id)|key-pair).*"
    r"|sig|sign|policy|pass|pwd?|exp|hdnt[sl]|__gda__",
    re.I,
)
_AZURE_SIGNATURE = re.compile(r"s(v|s|rt?|pr?|t|e|ip?|dd|es|k\w+|[acu]+o?id)")  # only beside `sig`
# A token is dropped from `talk.wav?token=…`. In `download?token=…` it may be all that names the file.
_TOKEN = re.compile(r".*(token|secret|key|auth(?!or$)|jwt|sess|ticket).*|_?sid|hash|md5|code", re.I)
_BARE_TOKEN = re.compile(r"[A-Za-z0-9%+/_.-]{16,}")  # with no parameter name
_DIGEST = re.compile(r"~[0-9a-f]{16}")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def redacted(text: str) -> str:
    """The text, with no credentials in any URL. `https://me:pw@host/a.wav?v=2&sig=x` gives `https://host/a.wav?v=2`.

    A URL that is signed again gives the same result, and the URLs of two files give different ones.
    """
    if "://" not in text:
        return text
    return _QUERY.sub(_without_signature, _LOGIN.sub(_without_login, text))


def printable(text: str) -> str:
    """Redacted, and with control characters other than newlines and tabs spelled out, as JSON spells them."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", redacted(text))


def make_logs_printable() -> None:
    """Apply `printable` to every record of mtk's loggers. A filter on their parent would not see those records."""
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (record.name or "").startswith(f"{__package__}."):
            record.msg, record.args = printable(record.getMessage()), ()
        return record

    logging.setLogRecordFactory(make_printable_record)


def _without_login(found: re.Match[str]) -> str:
    """On the web a user name alone is often a token. Elsewhere it is part of the address, as in `sftp://me@host`."""
    scheme, user = found[1], found[2]
    return f"{scheme}://" if scheme.lower().startswith("http") else f"{scheme}://{user}@"


def _without_signature(found: re.Match[str]) -> str:
    path, parameters = found[1], [parameter.partition("=") for parameter in found[2].split("&")]
    is_azure, kept = any(name == "sig" for name, _, _ in parameters), []
    for name, equals, value in parameters:
        if _SIGNATURE.fullmatch(name) or (is_azure and _AZURE_SIGNATURE.fullmatch(name)):
            continue
        if _BARE_TOKEN.fullmatch(name) and not value.strip("="):
            name, equals, value = "", "", _digest(name)
        elif _TOKEN.fullmatch(name):
            if _FILE_SUFFIX.search(path):
                continue
            value = _digest(value)
        elif not (_NAMES_A_FILE.fullmatch(name) or _SHORT_VALUE.fullmatch(value)):
            value = _digest(value)
        kept.append(name + equals + value)
    return f"{path}?{'&'.join(kept)}" if kept else path


def _digest(value: str) -> str:
    return value if _DIGEST.match(value) else f"~{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:16]}"
