"""Opening a dataset: find its files or build its object, wrap those in containers, and return a Source."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.mixture.spec import DatasetSpec
from mm_datamodule.mixture.user_function import UserFunction
from mm_datamodule.sources.containers.archives import MediaArchive, open_archive
from mm_datamodule.sources.containers.base import Container
from mm_datamodule.sources.containers.data_file import note_in_cache
from mm_datamodule.sources.containers.objects import choose_split, hub_folders, open_hub, rows_of_object
from mm_datamodule.sources.finding.file_set import open_files
from mm_datamodule.sources.finding.locations import find_files
from mm_datamodule.sources.parsing.columns import check_column_names, columns_in_use, has_column
from mm_datamodule.sources.parsing.whole_dataset import WholeDataset
from mm_datamodule.sources.row_reader import MediaPlace, RowReader, transform_of
from mm_datamodule.sources.source import Source
from mm_datamodule.sources.user_code.code_digest import code_digest, rows_digest
from mm_datamodule.sources.user_code.transform import KEEPS_NONE, TransformedRows
from mm_datamodule.sources.user_code.user_class import build_dataset
from mm_datamodule.storage.array_file import write_arrays
from mm_datamodule.storage.cache_file import UnwritableCacheError
from mm_datamodule.storage.digests import digest
from mm_datamodule.storage.files import is_url, split_query
from mm_datamodule.types.text import unsigned

log = logging.getLogger(__name__)
PARSER_VERSION = 12  # raise it when the same row would be parsed differently
_SPREAD_ROWS = 100


def open_source(spec: DatasetSpec, cache_dir: Path, *, tokenizer: Any = None, processor: Any = None) -> Source:
    """Open a dataset. Only the first time takes a pass over its files; nothing is ever written beside them."""
    cache_dir = Path(cache_dir).absolute()
    try:
        check_column_names(spec)
        for given in filter(None, (spec.transform, spec.augment)):
            _ = given.function  # a wrong path is reported now, and not by a worker
        archive = open_archive(spec.media_dir, spec.limits, cache_dir) if spec.media_dir else None
        if spec.path is not None:
            locations = find_files(spec.path, spec.split, cache_dir)
            return _source(spec, *open_files(spec, locations, cache_dir), archive, cache_dir)
        media_dir = spec.media_dir or os.getcwd()
        if spec.hub is not None:
            container, content = open_hub(spec, cache_dir)
            return _source(spec, [(container, media_dir)], content, archive, cache_dir)
        dataset, content = spec.dataset, None
        if spec.class_path is not None:
            offered = {"tokenizer": tokenizer, "processor": processor}
            dataset, content = build_dataset(spec.class_path, spec.init_args, offered, cache_dir)
        dataset = choose_split(dataset, spec.split)
        if _is_map_style(dataset):
            rows = rows_of_object(dataset, type(dataset).__name__, spec.limits)
            return _source(
                spec, [(rows, media_dir)], content and digest(content, rows_digest(rows, spec)), archive, cache_dir
            )
        from mm_datamodule.sources.iterable import IterableSource  # it imports torch, which files do not need

        place = MediaPlace(folder=media_dir, archive=archive)
        return IterableSource(spec, dataset, RowReader(spec, place, transform_of(spec, place), WholeDataset(spec)))
    except ConfigError as error:
        raise ConfigError(f"Dataset {spec.name!r}: {error}") from error


def _source(
    spec: DatasetSpec,
    parts: Sequence[tuple[Container, str]],
    content: str | None,
    archive: MediaArchive | None,
    cache_dir: Path,
) -> Source:
    containers = [container for container, _ in parts]
    places = [MediaPlace(folder=folder, archive=archive, reach=_reach(spec, rows, folder)) for rows, folder in parts]
    transforms = {place: transform for place in set(places) if (transform := transform_of(spec, place))}
    if spec.transform:
        transformed = TransformedRows(spec, list(zip(containers, map(transforms.__getitem__, places), strict=True)))
        content = content and _with_transform(content, spec, spec.transform, transformed, cache_dir)
        if not transformed.keeps_any():
            raise ConfigError(f"the {spec.transform} {KEEPS_NONE}")
        containers = [transformed]
    options = (
        (spec.skip, spec.limit, spec.prefix, spec.suffix, spec.system_prompt, spec.allow_urls, spec.is_video),
        (spec.rows_key, spec.prefixes, spec.system_prompts),
        [sorted(names.items()) for names in (spec.columns, spec.roles, spec.message_keys)],
        (spec.filters, spec.limits.max_row_bytes, spec.limits.max_nesting),
        (sorted(spec.ignore), spec.special_tokens == "none", spec.reads),
        (spec.keep, spec.group_by, spec.version),
    )
    folders = [unsigned(place.folder) for place in places]
    key = content and digest(repr((PARSER_VERSION, content, folders, archive and archive.digest, options)))
    _check_columns_exist(spec, containers, key, cache_dir)
    dataset = WholeDataset(spec, containers)
    readers = {place: RowReader(spec, place, transforms.get(place), dataset) for place in set(places)}
    return Source(spec, [(rows, readers[place]) for (rows, _), place in zip(parts, places, strict=True)], key)


def _reach(spec: DatasetSpec, container: Container, media_dir: str) -> tuple[str, ...] | None:
    """Return the folders whose files these rows may name, or None if they are the user's own and may name any."""
    if spec.hub is not None and not os.path.exists(spec.hub):
        return (*hub_folders(), *([spec.media_dir] if spec.media_dir else []))
    is_remote = is_url(container.name) and not container.name.startswith("file://")
    return (split_query(media_dir)[0],) if is_remote else None


def _with_transform(
    content: str, spec: DatasetSpec, transform: UserFunction, rows: Container, cache_dir: Path
) -> str | None:
    if (code := code_digest(transform.function, cache_dir)) is None:
        log.warning(
            f"Dataset {spec.name!r} is indexed anew in every run, since the source of its {transform} cannot be read, "
            "so a change to it would go unnoticed. Define it in a file."
        )
    return code and digest(content, code, rows_digest(rows, spec))


def _check_columns_exist(spec: DatasetSpec, containers: Sequence[Container], key: str | None, cache_dir: Path) -> None:
    """Refuse a column name that no row has. If misspelt, it would quietly lose all the images, or all the rows."""
    unseen, example = columns_in_use(spec), None
    note = note_in_cache(cache_dir, f"the check of the columns of {spec.name!r}", repr((key, sorted(unseen))))
    if not unseen or note.find():
        return
    for count, row in enumerate(_rows_spread_out_then_all(containers)):
        example = example or list(row)
        if not (unseen := {column for column in unseen if not has_column(row, column)}):
            if key and count > _SPREAD_ROWS:  # a rare column is searched for only once
                with suppress(UnwritableCacheError):
                    note.write(lambda output: write_arrays(output, {}))
            return
    if example is not None:
        raise ConfigError(
            f"no row has the column {min(unseen)!r}, which `columns`, `filters`, `keep` or `group_by` names. The first "
            f"row has {example}."
        )


def _rows_spread_out_then_all(containers: Sequence[Container]) -> Iterator[Mapping[str, Any]]:
    spread = ((each, row) for each in containers for row in range(0, len(each), 1 + len(each) // _SPREAD_ROWS))
    for container, number in chain(spread, ((each, row) for each in containers for row in range(len(each)))):
        try:
            row = container.read(number)
        except BadSampleError:
            continue
        if isinstance(row, Mapping):
            yield row


def _is_map_style(dataset: Any) -> bool:
    torch_data = sys.modules.get("torch.utils.data")  # whoever has an IterableDataset has imported it
    if torch_data is not None and isinstance(dataset, torch_data.IterableDataset):
        return False
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
