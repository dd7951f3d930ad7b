"""What the cache of features would take and save, from the index alone."""

from typing import Any

import numpy as np

from mm_datamodule.encoding.families.feature_layouts import FEATURE_LAYOUTS
from mm_datamodule.inspection.memory import in_units
from mm_datamodule.inspection.overlap import media_of
from mm_datamodule.inspection.run_figures import RunFigures
from mm_datamodule.run.planned_split import PlannedSplit
from mm_datamodule.storage.bounded_folder import default_bound


def feature_cache_notes(split: PlannedSplit, run: RunFigures | None) -> list[str]:
    encoder, totals = split.configured.encoder, [one.totals for one in split.index.statistics]
    config: Any = encoder.config
    plain = [number for number, dataset in enumerate(split.datasets) if dataset.source.spec.augment is None]
    tokens = sum(totals[number]["media_tokens"] for number in plain)
    if not tokens or type(encoder.rules) not in FEATURE_LAYOUTS or config is None or split.settings.collator:
        return []
    media = media_of(split, plain)
    distinct = tokens * len(np.unique(media)) / max(len(media), 1)
    layers = 1 + len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ())
    size = 2 * layers * config.get_text_config().hidden_size * distinct
    room = default_bound(split.settings.cache_dir)
    if run is None:
        needed, work = float(tokens), "in the first epoch, and all of it in later ones"
    else:
        each = [totals[number]["media_tokens"] * run.datasets[number].passes for number in plain]
        needed, work = sum(each), "in this run"
    saved = 1 - distinct / max(needed, distinct, 1)
    if run and not saved:
        return ["The cache of features would keep nothing, since no media come again in this run."]
    return [
        f"With a frozen tower and projector, the cache of features would take about {in_units(size)} in 16 bits "
        f"(by default it may take {in_units(room)}), and save {saved:.0%} of the tower's work {work}."
    ]
