"""Small ways to build a planner and to read its plans."""

from itertools import pairwise

import numpy as np

from benchmarks.plans import ArrayPlanner, samples_of
from mm_datamodule.planning import PlanSettings


def make_planner(lengths, *, media=None, labels=None, sizes=None, weights=None, **settings):
    return ArrayPlanner(samples_of(np.asarray(lengths), labels, media), PlanSettings(**settings), sizes, weights)


def plan_workload(workload, **settings):
    return make_planner(workload.lengths, media=workload.media_tokens, max_length=workload.capacity, **settings)


def micro_batches(plan):
    ids = plan.sample_ids.tolist()
    return [ids[start:stop] for start, stop in pairwise(plan.offsets)]


def micro_batch_numbers(plan):
    """Each sample's micro-batch, in a plan that holds each sample once."""
    numbers = np.empty(len(plan.sample_ids), np.int64)
    numbers[plan.sample_ids] = np.repeat(np.arange(len(plan.costs)), np.diff(plan.offsets))
    return numbers
