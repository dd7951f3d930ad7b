"""Chooses the few real rows on which a model of no known family is tried before training starts."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from mm_datamodule.encoding.encoder import Encoder
from mm_datamodule.errors import BadSampleError
from mm_datamodule.index.split_index import SplitIndex
from mm_datamodule.planning.steps import SampleKey, keys_of
from mm_datamodule.types.conversation import MEDIA_KINDS

_SAMPLES_OF_A_KIND = 5


def try_mixed_batch(index: SplitIndex, encoder: Encoder, *, batched: bool) -> None:
    """Without `batched`, a micro-batch is one sample, so the samples need not fit together."""

    def encode(keys: list[SampleKey]) -> None:
        for key in keys:
            dataset = index.datasets[key.dataset]
            with suppress(BadSampleError):  # the loader deals with it, as on_bad_sample says
                if (row := reader.read(key)) is not None:
                    encoder.encode(dataset.part(row, key.part), dataset.options, key.length)

    reader = index.piece_reader()
    keys = list(dict.fromkeys(unlike_samples(index)))
    for batch in [keys] if batched else [[key] for key in keys]:
        encoder.try_media(partial(encode, batch))


def unlike_samples(index: SplitIndex) -> Iterator[SampleKey]:
    """For each kind, yield the samples with the fewest and the most media tokens, and some from all over the data."""
    for kind in MEDIA_KINDS:
        if len(samples := index.notable_with(kind)):
            tokens = samples["media_tokens"]
            spread = np.linspace(0, len(samples) - 1, _SAMPLES_OF_A_KIND - 2, dtype=int)
            yield from keys_of(samples[[tokens.argmin(), tokens.argmax(), *spread]])
