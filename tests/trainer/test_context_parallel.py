"""A fit whose micro-batches are split between ranks ends with one process's weights, and logs its figures."""

import os
import shutil
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from mm_datamodule import FineTuner, MultimodalDataModule, PackingEfficiencyCallback, PreferenceTuner
from mm_datamodule.errors import ConfigError
from tests.lightning_parts import Plain, quiet_trainer, weights
from tests.processes import on_ranks, rank_count
from tests.rows import pair_rows, write_chats, write_questions, write_rows

UNLIKE = ("data/tokens_per_second", "data/wait_fraction", "data/rank_imbalance")  # clocks, and the ranks' own loads
LORA = {"lora": {"r": 2, "init_lora_weights": False}, "gradient_checkpointing": True}
# For each: the strategy, the module, its arguments, the rows, and the DataModule's arguments.
CASES = {
    "trees": ("ddp", FineTuner, {}, "questions", {"share_prefixes": True}),
    "packs": ("fsdp2", FineTuner, {"gradient_checkpointing": True}, "chats", {"loss_mean": "sqrt"}),
    "pairs": ("fsdp2", PreferenceTuner, LORA, "pairs", {"objective": "preference"}),
    "stream": ("ddp", FineTuner, LORA, "chats", {"batching": "stream"}),
    "cached": ("fsdp2", FineTuner, {"freeze": ["vision"]}, "questions", {}),
    "cached on one rank": ("ddp", FineTuner, LORA, "questions", {"share_prefixes": True}),
    "plain": ("ddp", Plain, {}, "chats", {}),
}


class Figures(Callback):
    def __init__(self):
        self.logged = {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.on_train_epoch_end(trainer, module)

    def on_train_epoch_end(self, trainer, module):
        figures = {name: float(value) for name, value in trainer.logged_metrics.items() if name not in UNLIKE}
        self.logged |= {(trainer.global_step, name): value for name, value in figures.items()}


def fit(case, folder, out, split, checkpoint=None, saves=False):
    """Returns how the weights have moved, and what was logged."""
    strategy, kind, options, rows, settings = CASES[case]
    ranks, figures = rank_count(), Figures()
    strategy = "auto" if ranks == 1 else ModelParallelStrategy(ranks, 1) if strategy == "fsdp2" else strategy
    options = options | {"feature_cache": split > 1 and "cached" in case}
    torch.manual_seed(0)
    module = (
        Plain("qwen3_vl") if kind is Plain else kind(folder, **options, learning_rate=0.01, optimizer=torch.optim.SGD)
    )
    rows = str(out / f"{rows}.jsonl")
    settings = settings | {"val_mixture": rows} if kind is not Plain else settings
    data = MultimodalDataModule(
        folder, mixture=rows, max_length=200, global_batch_size=2, num_workers=0, context_parallel=split, **settings
    )
    savers = [ModelCheckpoint(out / "saved", "{step}", every_n_train_steps=1, save_top_k=-1)] * saves
    trainer = quiet_trainer(
        devices=ranks,
        strategy=strategy,
        max_steps=2,
        val_check_interval=2,
        log_every_n_steps=1,
        enable_checkpointing=saves,
        callbacks=[PackingEfficiencyCallback(), figures, *savers],
    )
    before = weights(module)
    trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    return weights(module) - before, figures.logged


def _with_cached_features(folder, out):
    """Each rank has a cache of its own. The runs that fill them deal the images out; then one rank loses its cache."""
    cache = out / f"cache-{os.environ['RANK']}"
    with mock.patch.dict(os.environ, MM_DATAMODULE_CACHE=str(cache)):
        MultimodalDataModule(folder, mixture=str(out / "questions.jsonl"), max_length=200).prepare_data()
        found = {"cached": fit("cached", folder, out, 2)}
        fit("cached on one rank", folder, out, 2)
        assert len(list(cache.glob("features/*/*"))) == 10  # five images, under two models
        if cache.name == "cache-1":
            shutil.rmtree(cache / "features")
        return found | {"cached on one rank": fit("cached on one rank", folder, out, 2)}


def _on_two(folder, out):
    found = {case: fit(case, folder, out, 2) for case in ("packs", "stream", "plain")}
    found |= _with_cached_features(folder, out)
    found["resumed"] = fit("trees", folder, out, 2, out / "saved" / "step=1.ckpt")
    data = MultimodalDataModule(folder, predict_mixture=str(out / "chats.jsonl"), max_length=200, context_parallel=2)
    module = FineTuner(folder, generate_kwargs={"max_new_tokens": 1})
    answers = quiet_trainer(devices=2, strategy="ddp").predict(module, datamodule=data)
    found["predicted"] = [answer["row"] for batch in answers for answer in batch]
    data = MultimodalDataModule(folder, mixture=str(out / "chats.jsonl"), max_length=200, context_parallel=2)
    with pytest.raises(ConfigError, match="tensor_parallel_size=1"):
        quiet_trainer(devices=2, strategy=ModelParallelStrategy(1, 2)).fit(Plain("qwen3_vl"), datamodule=data)
    next(iter(data.train_dataloader()))  # a plain loop
    found["plain loop"] = [sample.row for sample in data.batch_info(0).samples]
    return found


def _on_four(folder, out):
    return {case: fit(case, folder, out, 2) for case in ("trees", "pairs")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model):
    out, folder = tmp_path_factory.mktemp("split"), tiny_model("qwen3_vl")
    write_chats(out / "chats.jsonl", 24, image_every=9, seed=1)
    write_questions(out / "questions.jsonl", images=5, questions=4, prompt_words=5, seed=2)
    write_rows(out / "pairs.jsonl", pair_rows(out, 14))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MM_DATAMODULE_CACHE", str(out / "cache"))
        two_by_two = on_ranks(
            _on_four, folder, out, ranks=4, timeout=280
        )  # first, so that it finds the reference itself
        patch.setenv("MM_DATAMODULE_CACHE", str(out / "another"))
        alone = {case: fit(case, folder, out, 1, saves=case == "trees") for case in CASES}
        return alone, on_ranks(_on_two, folder, out, timeout=280), two_by_two


@pytest.mark.slow
@pytest.mark.timeout(600)
class TestOnRanks:
    @pytest.mark.parametrize("case", CASES)
    def test_the_weights_and_every_logged_figure_are_those_of_one_process(self, runs, case):
        moved, logged = runs[0][case]
        for found in runs[1] if case in runs[1][0] else runs[2]:
            assert (found[case][0] - moved).norm() < 1e-3 * moved.norm()
            assert found[case][1] == pytest.approx(logged, rel=1e-4, abs=1e-5)
        assert any(name.startswith("val_loss") for _, name in logged) or case == "plain"

    def test_a_run_of_one_process_is_resumed_split(self, runs):
        moved = runs[0]["trees"][0]
        assert (runs[1][0]["resumed"][0] - moved).norm() < 1e-3 * moved.norm()

    def test_each_row_is_predicted_once(self, runs):
        assert sorted(row for found in runs[1] for row in found["predicted"]) == list(range(1, 25))

    def test_a_plain_loop_gives_both_ranks_one_batch(self, runs):
        assert runs[1][0]["plain loop"] == runs[1][1]["plain loop"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "number of processes, which is 1"),
        ({"batching": "bucket"}, 'batching="pack"'),
        ({"data_parallel": (0, 1)}, "data_parallel"),
    ],
)
def test_what_cannot_be_split_is_refused_at_setup(tmp_path, tiny_model, settings, cause):
    rows = write_chats(tmp_path / "rows.jsonl", 2)
    with pytest.raises(ConfigError, match=cause):
        MultimodalDataModule(tiny_model("llama"), mixture=rows, max_length=99, context_parallel=2, **settings).setup()
