"""Plans of preference pairs, checked against the sides' own tokens."""

import random
from collections import Counter

import numpy as np
import pytest

from benchmarks.plans import ArrayPlanner, as_pairs, samples_of
from mm_datamodule.index.prefix_hashes import hash_group
from mm_datamodule.planning import PlanSettings
from mm_datamodule.planning.prefixes import PrefixHashes, grow_tree
from mm_datamodule.types.layout import Content, Layout
from tests.planning.support import micro_batches


def random_pairs(rng):
    """Each side is a prompt and an answer. Many prompts begin alike, and a few pairs have nothing in common."""

    def text(least, most):
        return [rng.randrange(3, 50) for _ in range(rng.randint(least, most))]

    openings = [text(0, 40) for _ in range(4)]
    for _ in range(rng.randint(1, 60)):
        prompt = rng.choice(openings) + text(1, 8)
        yield (prompt, text(1, 20)), (prompt if rng.random() < 0.8 else text(1, 30), text(1, 20))


def planner_of(pairs, settings, share_prefixes):
    def measured(prompt, answer):
        ids = np.array(prompt + answer)
        return Layout(len(ids), ((len(prompt), len(ids)),), ()), Content(ids, ())

    marks = [hash_group([measured(*side) for side in pair], np.zeros(2, bool))[0] for pair in pairs]
    lengths = np.array([len(prompt + answer) for pair in pairs for prompt, answer in pair])
    trunks, tree = np.array([own.limit for own in marks]), None
    if share_prefixes:
        depths = np.array([depth for own in marks for depth in own.depths], np.int64)
        owners = np.repeat(np.arange(len(pairs)), [len(own.depths) for own in marks])
        digests = np.concatenate([own.digests for own in marks]).view(np.int64)
        found = PrefixHashes(samples=owners, depths=depths, media_depths=0 * depths, digests=digests)
        slots = lengths[::2] + lengths[1::2] - trunks + settings.separator * (trunks == 0)
        tree = grow_tree(found, slots, trunks, np.arange(len(pairs)))
    return ArrayPlanner(as_pairs(samples_of(lengths), trunks * (settings.batching == "pack")), settings, tree=tree)


@pytest.mark.parametrize("seed", range(40))
def test_pairs_come_once_whole_and_within_the_budget_and_share_only_what_they_have_alike(seed):
    rng = random.Random(seed)
    pairs, batching = list(random_pairs(rng)), rng.choice(["pack", "pack", "pack", "bucket", "pad"])
    settings = PlanSettings(
        batching=batching,
        max_length=70,
        micro_batch_size=rng.randint(2, 5),
        micro_batches_per_step=rng.randint(1, 8),
        separator=rng.randint(0, 1),
        seed=seed,
    )
    planner, sides = planner_of(pairs, settings, seed % 2), [side for pair in pairs for side in pair]
    for plan in map(planner.epoch, range(2)):
        assert len(plan.costs) == planner.steps * settings.micro_batches_per_step
        assert Counter(plan.sample_ids.tolist()) == Counter(range(len(sides)))
        for number, (ids, cost) in enumerate(zip(micro_batches(plan), plan.costs, strict=True)):
            assert [at % 2 for at in ids] == [0, 1] * (len(ids) // 2) and [at + 1 for at in ids[::2]] == ids[1::2]
            tokens = [sides[at][0] + sides[at][1] for at in ids]
            if batching != "pack":
                assert len(ids) * max(map(len, tokens), default=0) <= 2 * settings.budget
                continue
            shared = plan.samples_of(number)["shared"].tolist()
            for at, count, own, before in zip(ids, shared, tokens, [[], *tokens], strict=False):
                assert own[:count] == before[:count] and count < len(sides[at][0])
                assert at % 2 == 0 or sides[at][0] != sides[at - 1][0] or count == len(sides[at][0]) - 1
            separators = 0 if any(shared) else settings.separator * (len(ids) - 1)
            assert sum(map(len, tokens)) - sum(shared) + separators <= settings.budget
            alone, saved = (settings.cost.cost(sizes, 0).sum() for sizes in (list(map(len, tokens)), shared))
            assert cost == pytest.approx(alone - saved, abs=len(ids))
