"""The speed benchmarks at a tiny size. Each checks that its sides do the same work. No timing is asserted."""

import importlib.util
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoProcessor

from benchmarks import data, indexing, jobs, large_runs, loading, measuring, models, remote, scaling, trainers, training
from benchmarks.operations import Operations
from benchmarks.tasks import PACKED, TASKS, TRL, Size

QWEN3_TEMPLATE = Path(__file__).parents[2] / "shared/data/chat-templates/qwen3.jinja"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmarks")


def test_rounds_alternate_their_order():
    calls = []
    results = measuring.interleaved({name: lambda name=name: calls.append(name) or len(calls) for name in "ab"}, 3)
    assert results == {"a": [1, 4, 5], "b": [2, 3, 6]}


def test_a_ratio_is_the_median_of_the_rounds_own():
    figure = measuring.Figure(what="", beside="", unit="s", ours=[2, 30, 8], theirs=[1, 10, 1])
    assert figure.cells()[3] == "3.00 (2.00–8.00)"


def test_sides_that_do_unlike_work_are_refused():
    with pytest.raises(measuring.UnequalWorkError):
        measuring.require_equal("tokens", {"ours": 5, "theirs": 6})


@pytest.fixture(scope="module")
def narrow(scratch):
    """Gives a model's folder: the published processor and vocabulary, on one narrow layer."""

    @cache
    def folder(model):
        if model == "qwen2_vl":
            return models.with_random_weights(models.location(model, scratch), scratch)
        source, target = getattr(models, model.upper()), scratch / model
        config = AutoConfig.from_pretrained(source)
        small = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
        config.get_text_config().update(small | dict(num_key_value_heads=1, head_dim=16))
        if model == "smolvlm":
            config.vision_config.update(small)
        for part in (config, AutoProcessor.from_pretrained(source)):
            part.save_pretrained(target)
        return models.with_random_weights(str(target), scratch)

    return folder


SMALLEST = {
    "questions": Size(step=2, steps=1),
    "reasoning": Size(step=8, steps=1),
    "alpaca": Size(step=2, steps=2),
    "chat": Size(step=2, steps=1, pack=1024),
    "images": Size(step=2, steps=1, pack=1024),
}


@pytest.mark.parametrize("name", SMALLEST)
def test_every_side_trains_on_the_tokens_that_the_stock_tokenizer_gives_the_answers(scratch, narrow, name):
    task, template = TASKS[name], None
    if not importlib.util.find_spec("trl"):
        task = replace(task, sides=tuple(side for side in task.sides if side != TRL))
    if name == "reasoning":
        if not QWEN3_TEMPLATE.exists():
            pytest.skip("Qwen3's published template is not here.")
        template = QWEN3_TEMPLATE.read_text()
    figures = training.compare(task, SMALLEST[name], narrow(task.model), scratch, rounds=1, chat_template=template)
    assert [figure.beside for figure in figures] == list(task.sides[1:])


@pytest.fixture
def in_this_process(monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.setattr(jobs, "_in_a_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(measuring, "use_one_thread", lambda: None)


def test_both_sides_of_the_preference_task_train_on_both_answers(scratch, narrow, in_this_process):
    figures = training.compare(TASKS["preference"], Size(step=1, steps=2), narrow("smolvlm"), scratch, rounds=1)
    assert [figure.unit for figure in figures] == ["tokens a second", "tokens a CPU second", "GB at the peak"]


@pytest.mark.parametrize(("shape", "billions"), [("Qwen2.5-7B", 7.62), ("Qwen2-VL-2B", 2.21)])
def test_the_gpus_models_have_the_published_sizes(scratch, shape, billions):
    config = AutoConfig.from_pretrained(models.of_real_shape(shape, scratch))
    with torch.device("meta"):
        assert round(models._model_class(config).from_config(config).num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize("name", ["lora", "lora-preference", "lora-text"])
def test_the_gpus_jobs_run_on_narrow_models_in_batches_that_fit(scratch, in_this_process, monkeypatch, name):
    task, measure = replace(TASKS[name], epochs=min(TASKS[name].epochs, 2)), jobs._measure
    decoder = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    tower = models.SHAPES[task.cuda[0]][1] and {"depth": 1, "embed_dim": 16, "num_heads": 1}
    monkeypatch.setitem(models.SHAPES, task.cuda[0], (decoder | {"num_key_value_heads": 1}, tower))
    monkeypatch.setattr(data, "jpeg", lambda _, width, height, jpeg=data.jpeg: jpeg(scratch, width - 1200, 60))

    def in_little_memory(side, *arguments):
        if side == TRL and arguments[-1] > 1:
            raise torch.OutOfMemoryError
        return measure(side, *arguments)

    monkeypatch.setattr(jobs, "_measure", in_little_memory)
    folder = models.with_random_weights(models.of_real_shape(task.cuda[0], scratch), scratch)
    task = replace(task, model=task.cuda[0])
    figures = training.compare(task, Size(step=2, steps=1), folder, scratch, rounds=1, peak_tflops=1)
    assert [figure.unit for figure in figures].count("% MFU") == 1 + task.runs_again
    assert "micro-batches of 1 rows" in figures[2].note
    assert any((scratch / "cache-of-a-job").glob("features/*/*")) == bool(tower)


def test_a_side_that_labels_other_tokens_is_refused(scratch, narrow, monkeypatch):
    monkeypatch.setitem(training.TRAINERS, PACKED, partial(trainers.fine_tuner, train_on="all"))
    with pytest.raises(measuring.UnequalWorkError, match="labelled tokens"):
        training.compare(replace(TASKS["alpaca"], sides=(PACKED,)), Size(step=1, steps=1), narrow("smollm"), scratch)


def test_operations_are_those_that_torch_counts(narrow):
    model = models.load(narrow("smolvlm"))
    model.set_attn_implementation("eager")
    each, ids = Operations.of(model.config, tiles=1), torch.ones(1, 20, dtype=torch.long)
    with FlopCounterMode(display=False) as decoder:
        model(input_ids=ids).logits.sum().backward()
    with FlopCounterMode(display=False) as tower:
        patches = torch.ones(1, 1024, 16, requires_grad=True)
        model.model.vision_model.encoder(patches).last_hidden_state.sum().backward()
    assert decoder.get_total_flops() == pytest.approx(20 * (each.token + each.logits) + 20 * 20 * each.pair, abs=400)
    assert tower.get_total_flops() == each.image


def test_a_tree_counts_each_distinct_prefix_once():
    sequences = np.random.default_rng(0).integers(0, 2, (12, 6)).tolist()
    sequences = [sequence[: 1 + number % 6] for number, sequence in enumerate(sequences)]
    prefixes = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    each = Operations(token=1000, pair=1, logits=0, image=0)
    assert each.decoder_as_tree(sequences) == sum(1000 + len(prefix) for prefix in prefixes)


def test_indexing_gives_the_same_lengths_with_sharing_and_without(scratch):
    assert len(indexing.compare_sharing("qwen2_vl", 2, scratch, rows=6, files=2, sample=2, rounds=1).ratios) == 1


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl"])
def test_the_index_and_the_workers_count_what_the_processor_does(scratch, family):
    assert len(indexing.compare(family, 2, scratch, rows=6, files=2, sample=2, rounds=1).ratios) == 1
    *_, size = loading.compare(family, scratch, rows=2, workers=1, rounds=1)
    assert size.ratios[0] < 0.2


def test_the_late_checkpoint_resumes_at_nine_tenths_of_the_epoch(scratch):
    arguments = scaling.prepared(scratch, 1000)
    step = scaling.late_checkpoint(arguments, scratch / "late.ckpt")
    assert scaling.first_step(*arguments, scratch / "late.ckpt")[1] == step > 0


def test_the_benchmark_of_large_runs_gives_each_of_its_tables(scratch, monkeypatch):
    monkeypatch.setitem(large_runs.SETTINGS, "global_batch_size", 2)
    _, (_, epoch), *others = large_runs.awkward([500], scratch, rounds=1)
    assert 425 < int(epoch.split(",")[0]) < 450 and all(len(row) == 2 for row in others)
    assert list(large_runs.sharing([500], scratch, rounds=1))[1][1].startswith("500, ")
    assert len(list(large_runs.many([500], scratch, rounds=1, datasets=2))) == 4


def test_remote_files_give_the_rows_and_the_batches_of_local_ones(scratch, monkeypatch):
    pytest.importorskip("moto.server")
    monkeypatch.setattr(remote, "SETTLE_SECONDS", 0)
    assert len(remote.first_open(scratch, shards=1, rounds=1)[0].ratios) == 1
    assert len(list(remote.remote_start(scratch, shards=10, delay=0.001))) == 4
    *_, requests, size = remote.requests_for_an_image(scratch, rows=2)
    assert requests.ratios == size.ratios == [1]
    assert len(list(remote.samples_a_second("qwen2_vl", scratch, rows=2, workers=0, rounds=1, delay=0.001))) == 2
    assert len(remote.rows_indexed_a_second("qwen2_vl", scratch, rows=2, rounds=1, delay=0.001)[0].ratios) == 1
