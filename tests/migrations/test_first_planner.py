"""The planner of release 0.1.0 must give the plans that it gave, or its checkpoints would name other rows."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_datamodule.migrations.first_planner import FirstPlanner, Group, SampleSizes
from mm_datamodule.planning import PlanSettings
from tests.planning.test_planner import reference_inputs


def planner_of(lengths, labels=None, media=None, sizes=None, weights=None, **options):
    columns = lengths, lengths if labels is None else labels, 0 * lengths if media is None else media
    edges = np.cumsum([0, *(sizes or [len(lengths)])]).tolist()
    groups = [
        Group(name="a", start=edges[n], stop=edges[n + 1], weight=weights and weights[n]) for n in range(len(edges) - 1)
    ]
    numbers = dict(
        zip(("lengths", "label_tokens", "media_tokens"), (one.astype(np.int32) for one in columns), strict=True)
    )
    return FirstPlanner(SampleSizes(**numbers), groups, PlanSettings(**options))


def test_its_plans_never_change():
    digests = [planner_of(lengths, **options).epoch(3).digest()[:8] for lengths, options in reference_inputs()[:-1]]
    assert " ".join(digests) == "903a59f0 630fc2e9 1a10836b 1910aaa4 6430ee33 5ea251dc 6a4b3a12"


@settings(max_examples=40)
@given(st.integers(1, 200), st.integers(1, 400), st.sampled_from(["samples", "label_tokens"]), st.integers(0, 12))
def test_the_counts_of_earlier_epochs_follow_from_their_number(rows, samples, weight_by, epochs):
    lengths, labels = np.random.default_rng(rows).integers(1, 50, (2, rows))
    planner = planner_of(lengths, labels, samples_per_epoch=samples, weight_by=weight_by, batching="pad", max_length=50)
    counts = sum((np.bincount(planner.epoch(n).sample_ids, minlength=rows) for n in range(epochs)), np.zeros(rows))
    assert np.array_equal(planner.times_before(epochs), counts)
