import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import workloads
from mm_datamodule.errors import ConfigError
from mm_datamodule.migrations.old_data import steps_digest
from mm_datamodule.planning import PLANNER_VERSION, CostModel, PlanSettings, longest_sample
from tests.planning.support import make_planner, micro_batches, plan_workload

BATCHINGS = ["pack", "pad", "bucket"]


@st.composite
def cases(draw):
    options = {
        "batching": draw(st.sampled_from(BATCHINGS)),
        "max_length": draw(st.integers(8, 200)),
        "micro_batch_size": draw(st.integers(1, 5)),
        "micro_batches_per_step": draw(st.integers(1, 12)),
        "separator": draw(st.integers(0, 2)),
        "pad_to_multiple_of": draw(st.sampled_from([1, 3, 8])),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.integers(0, 2**40)),
        "balance_window": draw(st.sampled_from([1, 2, 3, 10**30])),
    }
    longest = longest_sample(PlanSettings(**options))
    return draw(st.lists(st.integers(1, longest), min_size=1, max_size=40)) * draw(st.integers(1, 6)), options


def slots_used(lengths, options):
    multiple = options["pad_to_multiple_of"]
    if options["batching"] == "pack":
        return math.ceil((sum(lengths) + options["separator"] * (len(lengths) - 1)) / multiple) * multiple
    return math.ceil(max(lengths) / multiple) * multiple * len(lengths)


def check_whole_steps_within_budget(planner, plan, lengths, options):
    batches = micro_batches(plan)
    assert len(batches) == len(plan.costs) == planner.steps * options["micro_batches_per_step"]
    assert sum(map(bool, batches)) == min(len(batches), len(plan.sample_ids))
    assert batches.count([]) < options["micro_batches_per_step"]
    for batch in filter(None, batches):
        assert slots_used([lengths[i] for i in batch], options) <= options["micro_batch_size"] * options["max_length"]
        assert options["batching"] != "pad" or len(batch) <= options["micro_batch_size"]


@settings(max_examples=200)
@given(cases(), st.integers(0, 10**6))
def test_each_sample_is_placed_once_in_whole_steps_within_the_budget(case, epoch):
    lengths, options = case
    planner = make_planner(lengths, **options)
    plan = planner.epoch(epoch)
    assert sorted(plan.sample_ids) == list(range(len(lengths)))
    check_whole_steps_within_budget(planner, plan, lengths, options)


@given(cases(), st.integers(10, 300), st.sampled_from(["samples", "tokens"]))
def test_drawn_epochs_keep_their_steps_and_the_budget(case, samples, weight_by):
    lengths, options = case
    planner = make_planner(lengths, samples_per_epoch=samples, weight_by=weight_by, **options)
    for plan in map(planner.epoch, range(3)):
        assert len(plan.sample_ids) == samples
        check_whole_steps_within_budget(planner, plan, lengths, options)


@settings(max_examples=30)
@given(cases())
def test_an_epoch_needs_no_earlier_one(case):
    lengths, options = case
    planner = make_planner(lengths, samples_per_epoch=50, weight_by="tokens", **options)
    in_turn = [micro_batches(planner.epoch(number)) for number in range(3)]
    fresh = make_planner(lengths, samples_per_epoch=50, weight_by="tokens", **options)
    assert micro_batches(fresh.epoch(2)) == in_turn[2]


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize(("lengths", "steps"), [([5], 1), ([16] * 9, 3), ([16] * 8, 2)])
def test_one_sample_or_all_at_capacity(batching, lengths, steps):
    planner = make_planner(lengths, batching=batching, max_length=16, micro_batches_per_step=4)
    assert planner.steps == steps
    assert Counter(map(len, micro_batches(planner.epoch(0)))) == Counter({1: len(lengths), 0: -len(lengths) % 4})


def test_separators_go_between_samples_only():
    assert make_planner([4] * 6, max_length=14, separator=1).steps == 2
    assert make_planner([4] * 6, max_length=13, separator=1).steps == 3
    assert make_planner([14], max_length=14, separator=1).steps == 1


@pytest.mark.parametrize(
    ("batching", "size", "longest"), [("pack", 1, 96), ("pack", 2, 100), ("pad", 2, 96), ("bucket", 2, 96)]
)
def test_the_longest_sample_still_fits_after_padding(batching, size, longest):
    options = {"batching": batching, "max_length": 100, "micro_batch_size": size, "pad_to_multiple_of": 8}
    assert longest_sample(PlanSettings(**options)) == longest
    assert make_planner([longest] * size, **options).steps == 1


@pytest.mark.parametrize("batching", BATCHINGS)
def test_only_a_shuffled_plan_changes_with_the_epoch_or_the_seed(batching):
    workload = workloads.make("chat", 300)

    def digests(shuffle):
        planners = [plan_workload(workload, batching=batching, shuffle=shuffle, seed=seed) for seed in (0, 1)]
        return {planner.epoch(number).digest() for planner in planners for number in (0, 1)}

    assert (len(digests(shuffle=True)), len(digests(shuffle=False))) == (4, 1)


def test_unshuffled_padding_keeps_the_files_order_and_splits_the_last_micro_batches():
    options = {"micro_batch_size": 4, "micro_batches_per_step": 3, "balance_window": 4, "shuffle": False}
    plan = make_planner(range(1, 14), batching="pad", max_length=16, **options).epoch(1)
    assert micro_batches(plan) == [[0, 1, 2, 3], [4, 5], [6, 7], [8, 9], [10, 11], [12]]
    assert plan.deal(0, 1).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("multiple", [1, 8])
@pytest.mark.parametrize("name", ["chat", "vlm"])
def test_buckets_are_mostly_real_tokens(name, multiple):
    workload = workloads.make(name, 10_000)
    options = {"batching": "bucket", "pad_to_multiple_of": multiple}
    batches = micro_batches(plan_workload(workload, micro_batches_per_step=8, **options).epoch(0))
    slots = sum(slots_used(workload.lengths[batch], options) for batch in batches)
    assert workload.lengths.sum() / slots >= 0.97
    assert slots / len(batches) >= 0.8 * workload.capacity


def test_a_pack_costs_its_samples_and_a_padded_micro_batch_its_slots():
    options = {"media": [0, 8], "max_length": 32, "micro_batch_size": 2, "cost": CostModel(attention=0.25, media=0.5)}
    assert options["cost"].cost([4, 10], [0, 8]).tolist() == [8, 39]
    assert make_planner([4, 10], **options).epoch(0).costs.tolist() == [47]
    assert make_planner([4, 10], batching="pad", **options).epoch(0).costs.tolist() == [74]


def reference_inputs():
    """Plans that go down each of the planner's paths, from sizes that no random generator made."""
    ids = np.arange(3000, dtype=np.int64)
    noise = ids**3 % 1_000_003
    skewed = 1 + noise % 61 * (noise % 67)
    mixed = {"sizes": [500, 2500], "weights": [0.7, 0.3], "temperature": 1.5, "weight_by": "label_tokens"}
    variants = [
        (skewed, {"balance_window": 4, "separator": 1}),
        (np.tile(skewed, 10), {}),
        (729 * (1 + noise % 5) + noise % 97, {}),
        (1 + np.arange(20_000, dtype=np.int64) ** 2 % 20_011, {"max_length": 32_768}),
        (skewed, {"labels": 1 + noise % skewed, **mixed}),
        (skewed, {"batching": "bucket", "pad_to_multiple_of": 8}),
        (skewed, {"batching": "pad", "micro_batch_size": 7}),
        (np.tile(skewed, 50), {"sizes": [1000, 149_000], "weights": [1, 9]}),  # several windows
    ]
    common = {"max_length": 4096, "micro_batches_per_step": 8, "seed": 5}
    return [(lengths, common | options | {"media": lengths // 3}) for lengths, options in variants]


def reference_digests():
    plans = (make_planner(lengths, **options).epoch(3) for lengths, options in reference_inputs())
    return {PLANNER_VERSION: " ".join(steps_digest(plan)[:8] for plan in plans)}


# If these change, raise PLANNER_VERSION. Migrations rely on them too, to go on exactly from an older checkpoint.
DIGESTS = {3: "826eed7a 3e5e6c3b 5419bc40 7c8e8aa4 4f6e8a61 1abb10da 13465aee 900d7f8c"}


def test_plans_change_only_with_the_planner_version():
    assert reference_digests() == DIGESTS


@pytest.mark.slow
def test_plans_are_the_same_without_the_cpus_vector_instructions():
    features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    result = subprocess.run(
        [sys.executable, "-c", "from tests.planning.test_planner import *; print(reference_digests())"],
        env=os.environ | {"NPY_DISABLE_CPU_FEATURES": features},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert result.stdout.strip() == str(DIGESTS)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batching", "packed"),
        ("weight_by", "rows"),
        ("max_length", 0),
        ("max_length", 4096.0),
        ("micro_batch_size", True),
        ("micro_batches_per_step", 0),
        ("separator", -1),
        ("pad_to_multiple_of", 128),
        ("shuffle", "false"),
        ("seed", -1),
        ("balance_window", 0),
        ("temperature", 0),
        ("temperature", float("nan")),
        ("samples_per_epoch", 0),
        ("samples_per_epoch", "1e6"),
    ],
)
def test_a_bad_setting_is_named_with_its_value(name, value):
    with pytest.raises(ConfigError, match=f"{name}.*{value}"):
        PlanSettings(**{"max_length": 100, name: value})
