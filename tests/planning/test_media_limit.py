"""`max_media_tokens`, checked against the samples' own media."""

import random

import numpy as np
import pytest

from benchmarks import workloads
from tests.planning.support import micro_batches, plan_workload
from tests.planning.test_trees import TURN, Written, computed_tokens, planner_of, text


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"separator": 1, "pad_to_multiple_of": 48, "micro_batches_per_step": 8},
        {"batching": "bucket", "pad_to_multiple_of": 64, "micro_batch_size": 2},
        {"sizes": [1000, 2000], "weights": [3, 1], "samples_per_epoch": 1700},
    ],
)
def test_no_micro_batch_passes_the_limit_but_a_sample_alone(settings):
    workload = workloads.make("vlm", 3000)
    planner = plan_workload(workload, max_media_tokens=5000, **settings)
    for epoch in map(planner.epoch, range(3)):
        over = [ids for ids in micro_batches(epoch) if workload.media_tokens[ids].sum() > 5000]
        assert over and all(len(ids) == 1 for ids in over)
        assert len(epoch) == planner.steps
        assert "weights" in settings or sorted(epoch.sample_ids) == list(range(3000))


def test_packs_are_as_full_as_the_larger_of_each_samples_two_shares_allows():
    workload = workloads.make("vlm", 10_000)
    shares = np.maximum(workload.lengths / 8192, np.minimum(workload.media_tokens / 6144, 1))
    assert plan_workload(workload, max_media_tokens=6144).steps <= 1.005 * shares.sum()


@pytest.mark.parametrize("wide_image", [0, 40])
def test_trees_keep_the_limit_and_still_share_their_images(wide_image):
    rng = random.Random(0)
    start = [(999, wide_image)] * bool(wide_image)
    prompts = [[*text(rng, 20), TURN] for _ in range(40)]
    pictures = [(number, 300 if number == 7 else rng.randint(20, 90)) for number in range(200)]
    rows = [
        [Written([*start, prompts[picture[0] % 40], picture, text(rng, 3, 9), text(rng, 2, 6)])]
        for picture in pictures
        for _ in range(3)
    ]
    planner, samples = planner_of(rows, max_length=600, max_media_tokens=200)
    plan = planner.epoch(0)
    assert max(computed_tokens(plan, samples)) <= 600
    computed = 0
    for pack in micro_batches(plan):
        own = {samples[number].pieces[-3] for number in pack}
        assert wide_image + sum(size for _, size in own) <= 200 or own == {pictures[7]}
        computed += len(own)
    assert computed < 1.05 * len(pictures)
