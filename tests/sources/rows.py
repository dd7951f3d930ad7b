"""Rows to write, and a short notation for what they should become."""

import io
import json
import os
import re
import tarfile
import zipfile

import yaml

from mm_datamodule.mixture.filters import parse_filters
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.sources.parsing.rows import RowParser
from mm_datamodule.types.conversation import MediaItem


def chat(question="Q", answer="A", **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **columns}


def numbered(start, stop):
    return [chat(answer=str(number)) for number in range(start, stop)]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tar_bytes(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return content.getvalue()


def zip_bytes(members, compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return content.getvalue()


def answers(source):
    return [source.read(row).messages[-1].parts[0] for row in range(len(source))]


def turns(conversation):
    """Each message as [role, *parts], with a media item as (kind, its file's name or its bytes)."""

    def short(source):
        if isinstance(source, tuple):
            return [short(frame) for frame in source]
        return os.path.basename(source) if isinstance(source, str) else source

    return [
        [message.role, *((p.kind, short(p.source)) if isinstance(p, MediaItem) else p for p in message.parts)]
        for message in conversation.messages
    ]


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def parse(row, **options):
    """The row as a dataset with these options reads it. Its media lie under /data."""
    return RowParser(DatasetSpec(name="data", path="/data/rows.jsonl", **options), "/data").parse(row)


def remedy(error, option, number=0):
    """A setting of this option that the error's message offers, as a registry would read it."""
    setting = yaml.safe_load(re.findall(rf"`({option}: .*?)`", str(error.value))[number])
    return {"filters": parse_filters(setting["filters"])} if option == "filters" else setting


def listed(row, kind):
    """The texts of a parsed row's notices of one kind."""
    return {notice.text for notice in row.notices if notice.kind == kind}
