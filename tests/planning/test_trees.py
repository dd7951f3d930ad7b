"""Plans with shared prefixes, checked against the samples' own tokens."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile

import numpy as np
import pytest

from benchmarks.plans import ArrayPlanner, samples_of
from mm_datamodule.index.prefix_hashes import hash_row
from mm_datamodule.planning import PLANNER_VERSION, PlanSettings
from mm_datamodule.planning.prefixes import PrefixHashes, grow_tree
from mm_datamodule.types.layout import Content, Layout
from tests.planning.support import micro_batches

TURN, PLACEHOLDER = 1, 2
IS_TURN = np.array([False, True, False])


@dataclass
class Written:
    """A sample whose `pieces` are lists of tokens, or (picture, size) for an image. The last piece is labelled."""

    pieces: list

    def __post_init__(self):
        self.seen, self.spans, self.pictures = [], [], []  # `seen` tells the pictures' tokens apart
        for piece in self.pieces:
            if isinstance(piece, tuple):
                self.spans.append((len(self.seen), len(self.seen) + piece[1], "image"))
                self.pictures.append(piece[0])
            self.seen += piece if isinstance(piece, list) else [-1 - piece[0]] * piece[1]
        self.length, self.first_label = len(self.seen), len(self.seen) - len(self.pieces[-1])

    def measured(self):
        ids = np.array(self.seen)
        content = Content(np.where(ids < 0, PLACEHOLDER, ids), tuple(self.pictures))
        return Layout(self.length, ((self.first_label, self.length),), tuple(self.spans)), content


def text(rng, least, most=None):
    return rng.choices(range(3, 5000), k=rng.randint(least, most or least))


def planner_of(rows, ids=None, sizes=None, weights=None, share=True, **settings):
    """`rows` are lists of samples. `ids` lists the samples that the mixture has, by default each once."""
    samples = [sample for row in rows for sample in row]
    marks = [one for row in rows for one in hash_row([sample.measured() for sample in row], IS_TURN)]
    lengths = np.array([sample.length for sample in samples], np.int32)
    joined = PrefixHashes(
        samples=np.repeat(np.arange(len(marks)), [len(one.depths) for one in marks]),
        depths=np.array([depth for one in marks for depth in one.depths], np.int64),
        media_depths=np.array([depth for one in marks for depth in one.media_depths], np.int64),
        digests=np.concatenate([one.digests for one in marks]).view(np.int64),
    )
    row_numbers = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    tree = grow_tree(joined, lengths, np.array([one.limit for one in marks]), row_numbers)
    ids = np.arange(len(samples)) if ids is None else np.array(ids)
    labels = np.array([len(sample.pieces[-1]) for sample in samples])
    media = np.array([sum(end - start for start, end, _ in one.spans) for one in samples])
    units = samples_of(lengths[ids], labels[ids], media[ids])
    planner = ArrayPlanner(units, PlanSettings(**settings), sizes, weights, tree if share else None, ids)
    return planner, [samples[i] for i in ids]


def computed_tokens(plan, samples, separator=0):
    """Each pack's slots, after a check that every share is true and allowed."""
    slots = []
    for number, pack in enumerate(micro_batches(plan)):
        shares = plan.samples_of(number)["shared"].tolist()
        assert not pack or shares[0] == 0
        for (before, own), shared in zip(pairwise(samples[i] for i in pack), shares[1:], strict=True):
            assert own.seen[:shared] == before.seen[:shared] and shared < own.first_label
            assert not any(start < shared < end for start, end, _ in own.spans)
        slots.append(sum(samples[i].length + separator for i in pack) - sum(shares) - separator * bool(pack))
    return slots


def tokens_of_the_trie(samples):
    ordered = sorted(sample.seen for sample in samples)
    alike = (takewhile(lambda pair: pair[0] == pair[1], zip(*both, strict=False)) for both in pairwise(ordered))
    return sum(map(len, ordered)) - sum(len(list(prefix)) for prefix in alike)


def conversation(rng, start, turns, reasoning):
    row, history = [], list(start)
    for _ in range(turns):
        history.append([TURN, *text(rng, 1, 12), TURN])
        answer = text(rng, 1, 12)
        row.append(Written([*history, text(rng, 0, reasoning) + answer]))
        history.append(answer)
    return row


def tangle(rng):
    """Prompts, images, documents, conversations and copies of rows, nested at random."""
    prompts = [[], *([text(rng, 1, 90)] for _ in range(rng.randint(0, 3)))]
    rows = []
    for number in range(rng.randint(1, 25)):
        middle = rng.choice([[], [(number, rng.randint(1, 60))], [text(rng, 5, 80)], [(0, 9), (number, 20)]])
        prompt = rng.choice(prompts)
        for _ in range(rng.choice([1, 1, 2, 5, 30])):
            rows.append(conversation(rng, prompt + middle, rng.choice([1, 1, 1, 2, 6]), rng.choice([0, 30])))
            rows += rows[-1:] * (rng.random() < 0.1)
    rng.shuffle(rows)
    return rows


@pytest.mark.parametrize("seed", range(60))
def test_any_tree_is_planned_within_the_budget_with_true_shares_and_even_turns(seed):
    rng = random.Random(seed)
    rows = tangle(rng)
    count, longest = sum(map(len, rows)), max(row[-1].length for row in rows) + 30
    ids = list(range(count)) + list(range(rng.randint(0, count))) * rng.choice([0, 0, 2])
    cut, weighted = rng.randint(1, len(ids)), seed % 2 and len(ids) > 20
    sizes = [size for size in (cut, len(ids) - cut) if size]
    settings = {
        "max_length": longest + rng.choice([0, 50, 1000]),
        "micro_batches_per_step": rng.choice([1, 2, 8, 64]),
        "separator": rng.choice([0, 1]),
        "balance_window": rng.choice([1, 4]),
        "samples_per_epoch": rng.choice([None, len(ids) // 3, 2 * len(ids) + 5]) if weighted else None,
    }
    planner, samples = planner_of(rows, ids, sizes, [2, 1] if weighted else None, seed=seed, **settings)
    turns = Counter()
    for epoch in range(5):
        plan = planner.epoch(epoch)
        assert len(plan.costs) == planner.steps * settings["micro_batches_per_step"]
        assert max(computed_tokens(plan, samples, settings["separator"])) <= settings["max_length"]
        turns.update(plan.sample_ids.tolist())
        for start, stop in pairwise(np.cumsum([0, *sizes])):
            counts = [turns[i] for i in range(start, stop)]
            assert max(counts) - min(counts) <= 1 if weighted else set(counts) == {epoch + 1}


def questions_on_images(rng, images, prompt=(), size=300, questions=(5, 5)):
    rows = [
        [Written([*prompt, (image, size), [TURN, *text(rng, 5, 20), TURN], text(rng, 2, 20)])]
        for image in range(images)
        for _ in range(rng.randint(*questions))
    ]
    rng.shuffle(rows)
    return rows


def test_a_prompt_and_the_images_under_it_are_computed_once_a_pack_and_packs_stay_full():
    rng = random.Random(0)
    rows = questions_on_images(rng, 600, [text(rng, 200)], questions=(1, 9))
    planner, samples = planner_of(rows, max_length=4096)
    plan = planner.epoch(0)
    slots = computed_tokens(plan, samples)
    assert sum(slots) <= 1.01 * (tokens_of_the_trie(samples) + 200 * (len(slots) - 1))
    assert sum(slots) / len(slots) > 0.97 * 4096
    assert sum(len({samples[i].pictures[0] for i in pack}) for pack in micro_batches(plan)) == 600


def test_a_group_too_large_for_a_pack_is_split_and_its_trunk_repeated():
    rng = random.Random(0)
    rows = [[Written([(image, 600), [TURN], text(rng, 19)])] for image in range(10) for _ in range(50)]
    planner, samples = planner_of(rows, max_length=1000)
    assert sorted(computed_tokens(planner.epoch(0), samples))[-20:] == [600 + 20 * 20] * 20
    assert planner.steps == 30


def test_groups_that_would_leave_packs_half_empty_are_split_if_their_trunks_are_short():
    rng = random.Random(0)
    rows = [[Written([(image, 40), [TURN], text(rng, 45, 65)])] for image in range(100) for _ in range(10)]
    planner, samples = planner_of(rows, max_length=1000)
    assert np.mean(computed_tokens(planner.epoch(0), samples)) > 930  # whole, they would fill 59%


@pytest.mark.parametrize("reasoning", [0, 300])
def test_a_conversations_history_is_computed_once(reasoning):
    rng = random.Random(0)
    rows = [conversation(rng, [], 8, reasoning) for _ in range(40)]
    planner, samples = planner_of(rows, max_length=16384)
    # Where an answer parts from the history, each of the two needs the token before it.
    assert sum(computed_tokens(planner.epoch(0), samples)) <= sum(tokens_of_the_trie(row) + 7 for row in rows)


def spread_over_steps(planner, values):
    """The variance of the steps' means of `values`, as a multiple of what random draws would give."""
    packs = [pack for epoch in range(4) for pack in micro_batches(planner.epoch(epoch))]
    return np.mean([len(pack) * (values[pack].mean() - values.mean()) ** 2 for pack in packs]) / values.var()


@pytest.mark.parametrize("ends_with_its_turn", [True, False])
def test_a_prompt_that_all_rows_share_leaves_steps_as_random_as_without_it(ends_with_its_turn):
    rng = random.Random(0)
    prompt = text(rng, 1500) + [TURN] * ends_with_its_turn
    tails = [[text(rng, 10, 60), text(rng, 5, rng.choice([50, 600]))] for _ in range(1200)]
    planner, samples = planner_of([[Written([prompt, *tail])] for tail in tails], max_length=4096)
    bare, _ = planner_of([[Written(tail)] for tail in tails], share=False, max_length=4096 - 1500)
    assert 0.8 < spread_over_steps(planner, np.arange(len(tails))) < 1.2
    log_lengths = np.log([len(tail[1]) for tail in tails])
    assert spread_over_steps(planner, log_lengths) < 1.2 * spread_over_steps(bare, log_lengths)
    assert planner.steps <= 1.08 * bare.steps
    mates = [{pair for pack in micro_batches(planner.epoch(n)) for pair in pairwise(sorted(pack))} for n in (0, 1)]
    assert len(mates[0] & mates[1]) < 0.15 * len(mates[0])
    assert max(computed_tokens(planner.epoch(0), samples)) <= 4096


def test_datasets_with_short_prompts_of_their_own_share_them_and_still_mix():
    rng = random.Random(0)
    prompts = [[*text(rng, 30), TURN] for _ in range(2)]
    rows = [[Written([prompt, text(rng, 5, 40), text(rng, 5, 200)])] for prompt in prompts for _ in range(1000)]
    planner, _ = planner_of(rows, max_length=4096)
    assert 0.7 < spread_over_steps(planner, np.arange(2000) // 1000) < 1.3
    assert planner.epoch(0).shared.sum() >= 31 * (2000 - 2 * planner.steps)


def test_trunks_too_short_to_pay_leave_the_plan_as_it_is_without_sharing():
    rng = random.Random(0)
    template, openings = text(rng, 5), [[*text(rng, 20), TURN] for _ in range(30)]
    rows = [[Written([template, rng.choice(openings), text(rng, 5, 50), text(rng, 300, 600)])] for _ in range(400)]
    on, off = (planner_of(rows, share=share, max_length=4096)[0].epoch(1) for share in (True, False))
    assert not on.shared.any() and on.digest() == off.digest()


def test_the_copies_of_a_repeated_row_are_not_tied_together():
    rows = questions_on_images(random.Random(0), 300)
    planner, samples = planner_of(rows, list(range(len(rows))) * 2, max_length=2048)
    packs = micro_batches(planner.epoch(0))
    assert sum(len({i % len(rows) for i in pack}) for pack in packs) > 0.85 * len(samples)  # if tied, 0.5
    assert planner.epoch(0).shared.sum() >= 2 * 300 * 4 * 300


@pytest.mark.parametrize("weight_by", ["samples", "tokens", "label_tokens"])
def test_weights_draw_whole_groups_and_keep_their_shares(weight_by):
    rng = random.Random(0)
    prompt = [text(rng, 400)]
    rows = questions_on_images(rng, 500, prompt, questions=(1, 9))
    first = len(rows)
    rows += [[Written([*prompt, text(rng, 5, 20), text(rng, 5, 80)])] for _ in range(500)]
    planner, samples = planner_of(
        rows, None, [first, 500], [1, 1], max_length=4096, weight_by=weight_by, samples_per_epoch=1500
    )
    amount = {"samples": lambda s: 1, "tokens": lambda s: s.length, "label_tokens": lambda s: len(s.pieces[-1])}
    amounts = np.array([amount[weight_by](sample) for sample in samples])
    for epoch in range(4):
        ids = (plan := planner.epoch(epoch)).sample_ids
        assert amounts[ids[ids < first]].sum() / amounts[ids].sum() == pytest.approx(0.5, abs=0.02)
        assert len(ids) == pytest.approx(1500, rel=0.03)
        assert len({samples[i].pictures[0] for i in ids[ids < first]}) < 0.22 * (ids < first).sum()
        assert np.mean(computed_tokens(plan, samples)) > 0.93 * 4096


def test_a_packs_cost_counts_what_is_computed():
    rows = [[Written([(0, 100), [TURN], [5] * 9])], [Written([(0, 100), [TURN], [6] * 19])]]
    plan = planner_of(rows, max_length=200)[0].epoch(0)
    assert plan.costs.tolist() == [pytest.approx(130 + (110**2 + 120**2 - 100**2) / 12288 + 100 / 2)]


def test_a_plan_with_trees_is_the_one_that_its_planner_version_names():
    """If a change alters this digest, raise PLANNER_VERSION."""
    rows = [row for seed in range(4) for row in tangle(random.Random(seed))]
    sizes = [500, sum(map(len, rows)) - 500]
    plans = [
        planner_of(rows, None, sizes, one, max_length=600, micro_batches_per_step=4)[0].epoch(1)
        for one in (None, [1, 2])
    ]
    assert (PLANNER_VERSION, [plan.digest() for plan in plans]) == (3, ["e701ec4f551114ab", "94d97c63cb06a60f"])
