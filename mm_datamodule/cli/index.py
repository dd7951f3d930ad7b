"""`index`: builds the cache, says where it is, or clears it."""

import argparse
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from mm_datamodule.cli.arguments import CommandParser
from mm_datamodule.types.text import counted, printable

if TYPE_CHECKING:
    from mm_datamodule.cli.config import Config
    from mm_datamodule.run.configured_data import ConfiguredData


def run(arguments: Sequence[str]) -> None:
    description = "Index a config's data ahead of a run, and say where the cache is and how large."
    parser = CommandParser("index", description, ranks=True)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--clear", action="store_true", help="remove all that this package keeps in the cache folder")
    action.add_argument(
        "--shard", type=_shard, metavar="K/N", help="do part K of N, counted from 0 or from 1, into a shared cache"
    )
    parser.add_argument("--processes", type=int, metavar="N", help="how many measure at once (default: the cores)")
    options, settings = parser.read(arguments)
    if options.processes is not None and options.processes < 1:
        parser.error(f"--processes must be at least 1, not {options.processes}")

    from rich.filesize import decimal

    from mm_datamodule.cli.config import Config
    from mm_datamodule.datamodule import imagined_run
    from mm_datamodule.inspection.cache_files import cache_size, clear_cache

    config = Config(options, settings)
    if not options.clear and (config.names_data or options.shard):
        configured = imagined_run(config.data()).configured
        if _build(configured, options.processes, options.shard or (0, 1)):
            _sort_rows(configured, config, options.world_size)
    files, size = cache_size(config.cache_dir)
    amount = f"{decimal(size)} in {counted(files, 'file')}"
    if options.clear:
        clear_cache(config.cache_dir)
        print(printable(f"Removed {amount} from {config.cache_dir}"))
    else:
        print(printable(f"The cache has {amount}, in {config.cache_dir}"))
    if not settings and not options.model:
        print("For a run that sets data.cache_dir, add its --config.")


def _shard(written: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", written.strip())
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"write K/N with K at most N, such as 3/16, not {written!r}")
    return int(match[1]), int(match[2])


def _build(configured: "ConfiguredData", processes: int | None, shard: tuple[int, int]) -> bool:
    """Return whether every index that can be cached is whole now."""
    from mm_datamodule.index.build import build_index, chunks_of
    from mm_datamodule.index.cache import WHOLE, IndexFolder
    from mm_datamodule.inspection.display import one_line
    from mm_datamodule.run.left_out import compared_with

    cache_dir, done, unfinished = configured.settings.cache_dir, set(), []
    for split in configured.settings.mixtures:  # rows that val_fraction holds out are in the training data's index
        if configured.streams(split) and split not in compared_with(configured.settings, "train"):
            print(f'The {split} data is streamed, as batching="stream" says, so it needs no index.')
            continue
        for dataset in configured.selection(split).datasets:
            if (identity := (dataset.name, dataset.options)) in done or dataset.source.iterable:
                continue
            done.add(identity)
            build_index(dataset, cache_dir, processes=processes, shard=shard, thorough=shard[1] == 1)
            if dataset.source.key is None:
                state = "cannot be cached, so each run measures them"
            elif (folder := IndexFolder(dataset, cache_dir)).find(WHOLE):
                state = "indexed"
            else:
                unfinished.append(folder)
                chunks = chunks_of(len(dataset.source))
                state = (
                    f"this shard is done. The cache has {len(folder.names() & chunks.keys()):,} of "
                    f"{counted(len(chunks), 'chunk')}, and the last shard to end completes the index"
                )
            print(f"{one_line(dataset.name)}: {counted(len(dataset.source), 'row')}, {state}.")
    return all(folder.find(WHOLE) for folder in unfinished)  # another shard may have ended meanwhile


def _sort_rows(configured: "ConfiguredData", config: "Config", world_size: int | None) -> None:
    """Store the rest of what a run would write to the cache, so that a read-only one serves it."""
    from mm_datamodule.run.launch import Launch
    from mm_datamodule.run.run import Run
    from mm_datamodule.run.settings import Split

    # A schedule's later plans follow from a step's size, and so from the launch.
    run = Run(configured, Launch.imagined(**config.launch(world_size)))
    for split in filter(configured.settings.has, get_args(Split)):
        run.prepare(split)
