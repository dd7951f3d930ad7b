"""The words that datasets use for roles, media and their columns."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from mm_datamodule.types.conversation import MediaKind

ROLES = {
    spelling: role
    for role, spellings in {
        "system": "system developer",
        "user": "user human",
        "assistant": "assistant gpt chatgpt model bot chatbot ai",
        "tool": "tool observation tool_response function function_response ipython",
        "function_call": "function_call tool_call",
    }.items()
    for spelling in spellings.split()
}

CHAT_COLUMNS = ("messages", "conversations", "conversation")
MEDIA_COLUMNS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("image", "images"),
    "video": ("video", "videos"),
    "audio": ("audio", "audios", "sound", "sounds", "speech"),
}
KIND_OF_COLUMN = {column: kind for kind, columns in MEDIA_COLUMNS.items() for column in columns}
KIND_OF_TAG: dict[str, MediaKind] = {
    "image": "image",
    "video": "video",
    "audio": "audio",
    "sound": "audio",
    "speech": "audio",
}
TAG = re.compile(rf"<({'|'.join(KIND_OF_TAG)})(?:-(\d{{1,6}}))?>")
# Columns that often name a row's media, but just as often where it once came from. Where `columns` names the media,
# these are listed as unread, and never count as lost.
LIKELY_MEDIA_COLUMNS = frozenset(
    {"file_name", "file_names", "img", "img_path", "image_path", "image_file", "image_url", "jpg", "png"}
    | {"video_path", "video_url", "audio_path", "audio_filepath", "audio_url", "wav"}
)

_EXTENSIONS: dict[MediaKind, str] = {
    "image": "jpg jpeg png webp bmp gif tif tiff avif ppm pgm",
    "video": "mp4 m4v mov avi mkv webm mpg mpeg",
    "audio": "wav flac mp3 ogg opus m4a aac",
}
KIND_OF_EXTENSION = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}

# Where an object or a content part holds its item.
SOURCE_KEYS = ("bytes", "frames", *KIND_OF_COLUMN, "image_url", "video_url", "audio_url", "input_audio", "url", "path")
MANIFEST_COLUMN = "audio_filepath"  # of NeMo's speech manifests
WEBDATASET_KEY = "__key__"  # the name that a row's members share
REASONING_WORDS = ("thinking", "reasoning", "thought", "thoughts", "think", "reasoning_text", "thinking_content")

START_KEYS = ("start", "video_start")
END_KEYS = ("end", "video_end")

_NUMBERED = re.compile(r"(image|img|video|audio)[_ -]?(\d{1,4})")


def is_webdataset_row(row: Mapping[str, Any]) -> bool:
    """Return whether a row's columns are a shard's members, and so hold some of their content twice.

    The `json` member's keys are columns too, and `txt` is also `text`. A table made from shards keeps that layout.
    """
    return WEBDATASET_KEY in row


@lru_cache(maxsize=1024)
def numbered_column(name: str) -> tuple[MediaKind, int] | None:
    """Return the kind and the number of a name such as image_1."""
    found = _NUMBERED.fullmatch(str(name))
    return (KIND_OF_TAG.get(found[1], "image"), int(found[2])) if found else None
