"""Text for messages, the terminal and files that others may read."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

_PLAIN_IN_YAML = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

HIDDEN = "REDACTED"
# A password may hold a slash. On the web a lone user is often a token, but Azure's `container@account` is no secret.
_LOGIN = re.compile(
    r"(?<=://)(?:[^\s/:]*:[^\s/]*|[^\s/:@\[]+:(?!\d*/)[^\s@?]{1,256})@|(?:(?<=http://)|(?<=https://))[^\s/]+@"
)
# A query ends before a sentence's punctuation, and before a mixture's `*`, `#` or `+`. A `+` inside base64 goes on.
_MORE_BASE64 = r"\+[A-Za-z0-9+/%=]*(?:[A-Z/%=][a-z0-9]*|(?=&))(?![\w/-]|[.:][\w/])"
_PARAMETER = rf"""[\w.%~-]+=[^\s&#*+'"<>]*(?:{_MORE_BASE64})?(?<![,.:;)])"""
_QUERY = re.compile(rf"\?({_PARAMETER}(?:&+(?:{_PARAMETER}|[\w-]+))*)")
# The parameters of S3's, GCS's, CloudFront's and Azure's signed URLs, and the usual names of tokens.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|.*(signature|token|secret|password|credential|accesskeyid|accessid|api[_-]?key)"
    r"|expires|policy|key-pair-id|auth|hmac|jwt|sig|s[vsrpte]|srt|spr|sip|si|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
_HARMLESS = re.compile(r"\d{0,6}|true|false", re.IGNORECASE)
_TRAINED_TEXT = ("prefix", "suffix", "system_prompt", "chat_template")


def unsigned(url: str) -> str:
    """Return a URL without its login and its signature, which may be renewed while the data stays the same.

    It may still hold a secret under a name that we do not know. So hash it, and write down only `redacted`.
    """

    def kept(query: re.Match[str]) -> str:
        parameters = [one for one in query[1].split("&") if not _SIGNING.fullmatch(one.partition("=")[0])]
        return "?" + "&".join(parameters) if parameters else ""

    return _QUERY.sub(kept, _LOGIN.sub("", url))


def redacted(text: str) -> str:
    """Return text whose URLs are unsigned, and show no value in their queries but small numbers and booleans."""

    def hidden(query: re.Match[str]) -> str:
        parameters = (one.partition("=") for one in query[1].split("&"))
        shown = (name + sign + (value if _HARMLESS.fullmatch(value) else HIDDEN) for name, sign, value in parameters)
        return "?" + "&".join(shown)

    return _QUERY.sub(hidden, unsigned(text))


def redacted_settings(value: Any) -> Any:
    """Return nested dicts and lists with all their URLs redacted, but for those in text that is trained on."""
    if isinstance(value, Mapping):
        return {
            redacted_settings(key): entry if key in _TRAINED_TEXT else redacted_settings(entry)
            for key, entry in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(map(redacted_settings, value))
    return redacted(value) if isinstance(value, str) and "://" in value else value


def printable(text: str) -> str:
    """`text` with escape codes, and whatever else a terminal would obey, spelt out."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def for_message(text: str) -> str:
    """Return text that is safe in a log or a terminal, whatever file names and URLs it quotes."""
    return printable(redacted(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("batch") else "s")


def first_few(items: Iterable[str], most: int = 20) -> str:
    """List the first distinct items, such as rows, and count the others."""
    distinct = list(dict.fromkeys(items))
    others = [f"and {len(distinct) - most:,} more"] if len(distinct) > most else []
    return printable("; ".join([*distinct[:most], *others]))


def yaml_list(names: Iterable[str]) -> str:
    """Write the names so that they can be pasted into a registry."""
    written = (name if _PLAIN_IN_YAML.fullmatch(name) else json.dumps(name, ensure_ascii=False) for name in names)
    return f"[{', '.join(dict.fromkeys(written))}]"
