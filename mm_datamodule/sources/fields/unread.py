"""What becomes of the columns and keys that nothing has read: lost media make the row bad, and the rest are listed."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from mm_datamodule.sources.fields.media_values import FoundMedia, may_hold_media, media_in
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.values import in_yaml, is_missing
from mm_datamodule.sources.fields.vocabulary import SOURCE_KEYS, WEBDATASET_KEY
from mm_datamodule.types.conversation import MediaItem, MediaKind
from mm_datamodule.types.notices import Notice

_ID_WORDS = frozenset({"id", "ids", "idx", "index", "uid", "uuid", "guid", "key", "hash", "md5", "sha1", "sha256"})
_ORIGIN_WORDS = frozenset({"source", "origin", "original", "orig", "meta", "metadata", "dataset", "exif", "title"})
_LOCATION_WORDS = frozenset({"url", "urls", "uri", "link", "path", "filepath", "file", "filename", "name", "src"})
_LOCATION_WORDS |= {"fn", "fname", "imgname", "imagename", "imgpath", "imagepath"}
_KIND_OF_WORD: dict[str, MediaKind] = {
    "image": "image",
    "img": "image",
    "photo": "image",
    "video": "video",
    "audio": "audio",
    "wav": "audio",
}
_QUALIFIERS = _KIND_OF_WORD.keys() | {"coco", "flickr", "300k", "download", "thumbnail", "local", "full", "relative"}
_DECORATIONS = frozenset({"avatar", "favicon"})  # of the page that a text was taken from
_BOOKKEEPING = frozenset(
    {"source", "data_source", "dataset", "dataset_name", "origin", "url", "license", "licence", "split", "subset"}
    | {
        "width",
        "height",
        "lang",
        "language",
        "date",
        "created_at",
        "timestamp",
        "unnamed: 0",
        "unnamed:_0",
        "__index_level_0__",
    }
)
# Names that begin or end with these words describe a row, even where they hold prose. OCR describes its image.
_FIRST_WORDS = frozenset({"meta", "metadata", "origin", "ocr", "exif"})
_LAST_WORDS = _ID_WORDS | _LOCATION_WORDS | _FIRST_WORDS | _BOOKKEEPING | {"title", "author", "speaker", "model"}
_LAST_WORDS |= {"type", "category", "categories", "subcategory", "subject", "topic", "domain", "field", "subfield"}
_LAST_WORDS |= {
    "tag",
    "keyword",
    "score",
    "dump",
    "class",
    "classes",
    "skill",
    "level",
    "difficulty",
    "genre",
    "accent",
    "time",
}
_ONE = {"image": "an image", "video": "a video", "audio": "audio"}
_WORD = re.compile(r"[A-Z]?[a-z\d]+|[A-Z\d]+")


def check_keys(keys: Mapping[str, Any], names: Iterable[str], scope: str, row: TrackedRow) -> None:
    """Deal with the unread keys of a message or of a part."""
    for name in names:
        if is_missing(value := keys[name]):
            continue
        found = next(media_in(value), None)
        if found is None or (scope not in ("message", "text", "texts") and _tells_origin(str(name), same_kind=True)):
            row.note_unread(str(name), scope, harmless=_is_harmless(str(name)))
        else:
            owner = "message" if scope == "message" else "part"
            cause = f"the key {name!r} of a {owner} holds {_ONE[found.kind]} that would be left out."
            row.refuse(
                f'{cause} Give it a part of its own, as in {{"type": "{found.kind}", "path": ...}}.', scope, name
            )


def check_columns(row: TrackedRow, items: Iterable[MediaItem], never_lost: Container[str]) -> list[str]:
    """Deal with a row's unread columns, and return those that are listed. `items` are the media that were read."""
    listed = []
    lost: dict[str, MediaKind] = {}
    media: list[MediaItem] = []
    for column, value in row.items():
        if column in row.read or is_missing(value):
            continue
        name = str(column)
        if may_hold_media(value) and (found := list(media_in(value))):
            media = media or list(items)
            others = list(_not_among(found, media))
            if not others and not any(isinstance(one.source, str) for one in found):
                continue  # the very bytes that were read, as a WebDataset member has them under two names
            if others and not (name in never_lost or _is_copy(value, row) or _is_provenance(name, others, media)):
                lost[name] = others[0].kind
                continue
        row.note_unread(name, "row", harmless=_is_harmless(name) or (type(value) is str and _is_copy(value, row)))
        listed.append(column)
    if lost:
        row.refuse(_lost_media(lost, row, media), "row", *lost)
    return listed


def refuse_ids_of_absent_media(row: TrackedRow, columns: Iterable[str], items: Iterable[MediaItem]) -> None:
    """Refuse a question that has no media, but an `image_id` or the like."""
    for column in columns:
        if kind := _kind_named_by(str(column)):
            if any(items):
                return
            cause = (
                f"it has {column} but no {kind}, so its question has nothing to go by. If that is the file's path, set "
                f"`columns: {{{kind}: {in_yaml(column)}}}`. If not, make the path from it with a `transform`."
            )
            row.refuse(cause, "row", column)


@lru_cache(maxsize=1024)
def _kind_named_by(name: str) -> MediaKind | None:
    words = _words(name)
    others = words - _QUALIFIERS
    if not others or not others <= _ID_WORDS | _LOCATION_WORDS:
        return None
    return next((kind for word, kind in _KIND_OF_WORD.items() if word in words), None)


def describes_the_row(name: str) -> bool:
    """Whether a name says that its column is about the row, as `question_type` does, and no part of it."""
    words = [word.lower() for word in _WORD.findall(str(name))] or [""]
    last = words[-1]
    return _is_harmless(str(name)) or words[0] in _FIRST_WORDS or bool({last, last.removesuffix("s")} & _LAST_WORDS)


def _is_copy(value: Any, row: TrackedRow) -> bool:
    """Whether a column that was read has the same text."""
    for name in row.read if type(value) is str else ():
        if type(other := row.get(name)) is str and other == value:
            return True
    return False


def list_scalar_columns(row: TrackedRow) -> None:
    """List a tokenised row's texts and single numbers. They refuse no row, as a user's collator may read them."""
    for name, value in row.items():
        first = value[0] if type(value) is list and value and isinstance(value[0], str) else value
        if isinstance(first, str | int | float) and name not in row.read and not is_missing(first):
            row.note_unread(str(name), "row", harmless=_is_harmless(str(name)))


def unread_beside_rows(name: str, *, harmless: bool) -> Notice:
    """Return the notice for a key that a JSON file has beside its list of rows."""
    harmless = harmless or _is_harmless(name) or name in ("version", "info", "licenses")
    return Notice(name, "harmless" if harmless else "unread", "file's key", f"file.{name}")


def _lost_media(lost: Mapping[str, MediaKind], row: TrackedRow, media: Sequence[MediaItem]) -> str:
    name, kind = next(iter(lost.items()))
    names = [place for column in lost if lost[column] == kind for place in _places(column, row.get(column))]
    first = 1 + any(item.kind == kind for item in media)
    numbered = [f"{kind}_{number}: {column}" for number, column in enumerate(names, first)]
    setting = ", ".join(numbered) if first + len(names) > 2 else f"{kind}: {names[0]}"
    return f"the column {name!r} holds {_ONE[kind]} that would be left out. Set `columns: {{{setting}}}` to read it."


def _places(name: str, value: Any) -> list[str]:
    """Spell where a column holds its media, as `columns` takes it: `meta.photo` for a key of an object."""
    if not isinstance(value, Mapping) or not value.keys().isdisjoint((*SOURCE_KEYS, "array")):
        return [name]
    inner = [key for key in value if str(key).isidentifier() and any(media_in(value[key]))]
    return [place for key in inner for place in _places(f"{name}.{key}", value[key])] or [name]


def _not_among(found: Iterable[FoundMedia], media: Sequence[MediaItem]) -> Iterator[FoundMedia]:
    sources = [one for item in media for one in (item.source if isinstance(item.source, tuple) else [item.source])]
    paths = [source for source in sources if isinstance(source, str)]
    for one in found:
        if isinstance(one.source, str):
            # Only the whole name counts, since masks/1.png is not images/1.png.
            ending = "/" + one.source.replace("\\", "/").removeprefix("./").lstrip("/")
            is_read = any(path.endswith(ending) or path == one.source for path in paths)
        else:
            is_read = any(one.source is each or (type(each) is bytes and each == one.source) for each in sources)
        if not is_read:
            yield one


def _is_provenance(name: str, found: Sequence[FoundMedia], media: Sequence[MediaItem]) -> bool:
    """Whether a column only says where the media that were read came from, as `url` beside `image` does."""
    if _DECORATIONS & _words(name) and all(isinstance(one.source, str) and "://" in one.source for one in found):
        return True
    if not media or not all(isinstance(one.source, str | os.PathLike) for one in found):
        return False
    kinds = {"image" if isinstance(item.source, tuple) else item.kind for item in media} | {i.kind for i in media}
    # A frame or a sound may have been taken from a video, so a video's web address is no second item.
    same_kind = all(one.kind in kinds or (one.kind == "video" and "://" in one.source) for one in found)
    return _tells_origin(name, same_kind=same_kind)


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(name))


@lru_cache(maxsize=1024)
def _tells_origin(name: str, *, same_kind: bool) -> bool:
    words = _words(name)
    if words & {"source", "original", "orig"} and words & {"image", "img", "images"} and not words & _LOCATION_WORDS:
        return False  # in editing data, `source_image` is an input
    if "metadata" not in words and not words <= _ID_WORDS | _ORIGIN_WORDS | _LOCATION_WORDS | _QUALIFIERS:
        return False
    return bool(words & (_ID_WORDS | _ORIGIN_WORDS)) or (same_kind and bool(words & _LOCATION_WORDS))


@lru_cache(maxsize=1024)
def _is_harmless(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    is_id = bool(words) and words[-1] in _ID_WORDS - {"ids", "key"} and not {"answer", "label", "correct"} & {*words}
    return is_id or name.lower() in _BOOKKEEPING or name in ("", "key", WEBDATASET_KEY, "__url__")
