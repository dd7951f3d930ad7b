"""The DataModule, which wires the stages together."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from mm_datamodule.batching.batch_info import BatchInfo
from mm_datamodule.batching.divisors import LossMean
from mm_datamodule.batching.loss_use import Objective
from mm_datamodule.encoding.encoder import load_encoder
from mm_datamodule.errors import UserError
from mm_datamodule.index.cache import default_cache_dir
from mm_datamodule.loading.loader import LoaderFactory
from mm_datamodule.loading.plain_loader import as_data_loader
from mm_datamodule.migrations.data_state import held_out_in, migrate_state
from mm_datamodule.mixture import Registry
from mm_datamodule.planning.settings import WeightBy
from mm_datamodule.run.configured_data import ConfiguredData
from mm_datamodule.run.launch import Launch
from mm_datamodule.run.ranks import Ranks, is_distributed, parse_data_parallel
from mm_datamodule.run.run import Run
from mm_datamodule.run.settings import (
    Batching,
    Mixture,
    Settings,
    Split,
    parse_budget,
    parse_dtype,
    parse_schedule,
)
from mm_datamodule.run.state import make_state, restore
from mm_datamodule.trainer.feature_cache import FeatureCache
from mm_datamodule.trainer.finetuner import FineTuner
from mm_datamodule.trainer.launch import check_strategy, launch_of, settle_accumulation
from mm_datamodule.trainer.lightning_internals import avoid_inference_mode
from mm_datamodule.trainer.memory import MemoryCallback
from mm_datamodule.trainer.model_setup import ModelSetupCallback
from mm_datamodule.trainer.preemption import PreemptionCallback
from mm_datamodule.trainer.resume import ResumeCallback
from mm_datamodule.types.budgets import ImageBudget, VideoBudget
from mm_datamodule.types.overlong import Overlong

_SPLIT_OF_STAGE: dict[str, Split] = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class MultimodalDataModule(LightningDataModule):
    """A mixture of datasets, sharded by rank, as packed or padded batches for `model(**batch)`.

    Args:
        model_name_or_path: Whose processor and config to use. The weights are never loaded.
        mixture: The training data: a data file, an expression such as "charts*2+chat#10", or weights by name.
        max_length: The longest sample, in tokens as the model sees them, media included.
        registry: A YAML file that names the datasets, a list of them (later ones win), or the same mapping.
        val_mixture: The validation data, in the same grammar.
        test_mixture: The test data.
        predict_mixture: The data to predict on. Its batches hold left-padded prompts.
        val_fraction: About this share of the training rows is held out for validation instead. Rows with an image or a
            prompt in common are held out together.
        allow_overlap: Train on rows that the validation or the test data has too. By default they are left out.
        batching: Planned packs, padded batches, padded batches of like length, or packs made on the fly.
        micro_batch_size: A micro-batch has micro_batch_size × max_length token slots.
        max_media_tokens: The most media tokens in a micro-batch, unless one sample alone has more.
        global_batch_size: micro_batch_size × accumulation × data-parallel ranks. Sets the Trainer's accumulation.
        group_micro_batches: Yield one list of micro-batches a step, for manual optimization.
        weight_by: What a mixture's weights share out.
        temperature: Above 1, flattens the datasets' shares.
        samples_per_epoch: The size of an epoch; by default the data's.
        shuffle: False gives every epoch the same order.
        balance_window: The steps within which micro-batches of like cost are put side by side.
        overlong: What to do with a row past max_length. Under "auto", a document goes on in further samples, and a
            conversation ends after its last whole answer that fits. Under "window", a conversation goes on too.
        on_bad_sample: What to do with a row that cannot be used.
        max_bad_fraction: The share of a dataset's rows past which skipping them is fatal.
        on_changed_data: What to do on a resume if the data or the batch settings are not the checkpoint's: stop,
            "restart" the epoch, or "continue" with the rows that have not been trained.
        train_on: Which turns are labelled. "each_answer" makes a sample of each answer, with the turns before it.
        chat_template: A Jinja template in place of the model's.
        image: The images' budget: max_pixels for each, max_tokens for all of a sample's.
        video: A video's budget: fps, max_frames, max_pixels, min_pixels, max_tokens.
        processor: A ready processor or tokenizer in place of the model's, or the Family of a model of your own.
        processor_kwargs: Passed to AutoProcessor.from_pretrained.
        collator: Your own, with batching "pad" or "bucket". It gets a list of dicts.
        num_workers: Worker processes a rank; by default its cores ÷ the ranks that share them, at most 8.
        seed: Of the order of the data.
        cache_dir: Where indexes are kept; by default $MM_DATAMODULE_CACHE or ~/.cache/mm_datamodule.
        pad_to_multiple_of: Rounds a micro-batch's length up, inside its budget.
        dtype: Of floating-point media, such as "bfloat16".
        context_parallel: So many ranks split each micro-batch between them, and count as one data-parallel rank.
        data_parallel: This process's (rank, size), for layouts that Lightning does not know. Processes with one rank
            get identical batches.
        family: With "generic", the model's processor encodes each media item alone, whatever family it has and with no
            trial. Multimodal batches are then padded.
        label_logits_only: Make the model compute logits only where there is a label. The loss is the same.
        share_prefixes: Compute once the tokens and media that a pack's samples begin with alike.
        objective: With "preference", each row is a prompt with a chosen and a rejected answer. With "rated", it is a
            prompt with one or more answers, and a reward for each.
        loss_mean: What counts alike in a step's loss: each label token, each sample, or with "sqrt" a sample of n
            labels as √n. Anything but "token" needs `batch_loss`, as loss weights do.
        mixture_schedule: Later mixtures, as [{step: 900, mixture: "best"}]. Each holds from that optimizer step on.
    """

    def __init__(
        self,
        model_name_or_path: str | None = None,
        *,
        mixture: Mixture | None = None,
        max_length: int,
        # A bare dict: LightningCLI would build any class_path inside an `Any` itself, without our tokenizer.
        registry: str | Path | list[str | Path] | dict | None = None,  # type: ignore[type-arg]
        val_mixture: Mixture | None = None,
        test_mixture: Mixture | None = None,
        predict_mixture: Mixture | None = None,
        val_fraction: float = 0.0,
        allow_overlap: bool = False,
        batching: Batching = "pack",
        micro_batch_size: int = 1,
        max_media_tokens: int | None = None,
        global_batch_size: int | None = None,
        group_micro_batches: bool = False,
        weight_by: WeightBy = "samples",
        temperature: float = 1.0,
        samples_per_epoch: int | None = None,
        shuffle: bool = True,
        balance_window: int = 1,
        overlong: Overlong = "auto",
        on_bad_sample: Literal["skip", "raise"] = "skip",
        max_bad_fraction: float = 0.01,
        on_changed_data: Literal["raise", "restart", "continue"] = "raise",
        train_on: Literal["assistant", "last_answer", "each_answer", "all"] = "assistant",
        chat_template: str | None = None,
        image: dict[str, Any] | None = None,
        video: dict[str, Any] | None = None,
        processor: Any = None,
        processor_kwargs: dict[str, Any] | None = None,
        collator: Callable[[list[Any]], Any] | None = None,
        num_workers: int | None = None,
        seed: int = 0,
        cache_dir: str | Path | None = None,
        pad_to_multiple_of: int | None = None,
        dtype: str | torch.dtype | None = None,
        label_logits_only: bool = False,
        share_prefixes: bool = False,
        objective: Objective = "sft",
        loss_mean: LossMean = "token",
        context_parallel: int = 1,
        data_parallel: tuple[int, int] | None = None,
        family: Literal["auto", "generic"] = "auto",
        # A bare dict: LightningCLI would read the text inside an `Any` as YAML again, and "2024.10" as a number.
        mixture_schedule: list[dict] | None = None,  # type: ignore[type-arg]
    ) -> None:
        super().__init__()
        mixture, schedule = parse_schedule(mixture, mixture_schedule)
        mixtures: dict[Split, Mixture | None]
        mixtures = {"train": mixture, "val": val_mixture, "test": test_mixture, "predict": predict_mixture}
        settings = Settings(
            mixtures={split: written for split, written in mixtures.items() if written is not None},
            schedule=schedule,
            val_fraction=float(val_fraction),
            allow_overlap=bool(allow_overlap),
            image=parse_budget("image", ImageBudget, image),
            video=parse_budget("video", VideoBudget, video),
            max_length=max_length,
            batching=batching,
            micro_batch_size=micro_batch_size,
            max_media_tokens=max_media_tokens,
            global_batch_size=global_batch_size,
            group_micro_batches=group_micro_batches,
            weight_by=weight_by,
            temperature=float(temperature),
            samples_per_epoch=samples_per_epoch,
            shuffle=bool(shuffle),
            balance_window=balance_window,
            overlong=overlong,
            on_bad_sample=on_bad_sample,
            max_bad_fraction=max_bad_fraction,
            on_changed_data=on_changed_data,
            collator=collator,
            num_workers=num_workers,
            seed=seed,
            cache_dir=Path(cache_dir).expanduser().absolute() if cache_dir else default_cache_dir(),
            pad_to_multiple_of=1 if pad_to_multiple_of is None else pad_to_multiple_of,
            dtype=parse_dtype(dtype),
            label_logits_only=bool(label_logits_only),
            share_prefixes=bool(share_prefixes),
            objective=objective,
            loss_mean=loss_mean,
            context_parallel=context_parallel,
        )
        self._data_parallel = parse_data_parallel(data_parallel)
        self._model_name, self._processor_kwargs = str(model_name_or_path), dict(processor_kwargs or {})
        encoder = partial(
            load_encoder,
            model_name_or_path,
            processor=processor,
            processor_kwargs=self._processor_kwargs,
            chat_template=chat_template,
            train_on=train_on,
            family=family,
        )
        self._configured = ConfiguredData(settings, Registry.load(registry), encoder)
        # One DataModule may serve several Trainers, and plain loops between them. Each use is a run of its own.
        self._latest: tuple[Trainer | None, LoaderFactory] | None = None
        self._last_fit: Run | None = None
        self._feature_cache: FeatureCache | None = None  # from use_feature_cache
        if not settings.has("val") and type(self).val_dataloader is MultimodalDataModule.val_dataloader:
            # Lightning takes the hook's presence for validation data, and would warn of it.
            self.val_dataloader = partial(LightningDataModule.val_dataloader, self)  # type: ignore[method-assign]

    @property
    def processor(self) -> Any:
        """The model's processor, or its tokenizer if it has only that."""
        return self._configured.encoder.processor

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None, "_last_fit": None}  # a spawned rank opens its own run

    def prepare_data(self) -> None:
        if trainer := self._running_trainer():
            self._share_hub_options(trainer)
        try:
            run = imagined_run(self, _launch_ahead(trainer, self._configured.settings.context_parallel))
            for split in self._splits(trainer.state.fn if trainer else None):
                run.prepare(split)
        except UserError:
            # The other ranks would see only a lost connection. Setup meets the error again, and tells them all.
            if not (trainer and is_distributed()):
                raise

    def setup(self, stage: str | None = None) -> None:
        if trainer := self._running_trainer():
            self._latest = None  # each stage opens its data afresh
            self._share_hub_options(trainer)
            avoid_inference_mode(trainer)
            if stage == "fit":
                self._set_up_fit(trainer)
        for split in self._splits(stage):
            self._loaders().run.split(split)

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader("predict")

    def batch_info(self, batch_idx: int) -> BatchInfo:
        """A batch's counts, and each of its samples' dataset and row, from the loader that is running or ran last."""
        if self._latest is None:
            raise LookupError("No loader has yielded a batch in this process.")
        trainer, loaders = self._latest
        return loaders.batch_info(batch_idx, "train" if trainer and trainer.training else None)

    def save_processor(self, folder: str | Path) -> None:
        """Save the processor with training's chat template and media budgets. It warns of any that it cannot hold."""
        self._loaders().run.processor_export.save(folder)

    def state_dict(self) -> dict[str, Any]:
        if self._latest and "train" in self._latest[1].run.splits:
            return make_state(self._latest[1].run)
        return make_state(self._last_fit) if self._last_fit else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = self._running_trainer()
        if state_dict and trainer is None:
            run = self._loaders().run
            restore(run, migrate_state(state_dict, run))
        elif state_dict and trainer and trainer.state.fn == "validate" and self._configured.settings.val_fraction:
            run = self._loaders().run  # in a fit, ResumeCallback loads the state, with the whole checkpoint at hand
            run.hold_out_as_in(held_out_in(state_dict, run))

    def teardown(self, stage: str) -> None:
        if self._latest:
            self._latest[1].close()

    def on_exception(self, exception: BaseException) -> None:
        MultimodalDataModule.teardown(self, "")  # not a subclass's, which expects a stage that has ended

    def _set_up_fit(self, trainer: Trainer) -> None:
        check_strategy(trainer)
        earlier = ResumeCallback.of(trainer)
        if earlier and earlier.has_set_accumulation(trainer) and self._configured.settings.global_batch_size:
            trainer.accumulate_grad_batches = 1
        settle_accumulation(trainer, self._configured.settings, self._data_parallel)
        run = self._loaders().run
        # Ours come first, so that a step counts as completed before any other callback can save a checkpoint.
        ours = ResumeCallback(run, earlier), PreemptionCallback(), ModelSetupCallback(run), MemoryCallback(run)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [*ours, *(callback for callback in callbacks if type(callback) not in map(type, ours))]
        self._last_fit = run

    def _share_hub_options(self, trainer: Trainer) -> None:
        """Load the processor and config from where FineTuner's weights came from, such as the same revision."""
        module = trainer.lightning_module
        if isinstance(module, FineTuner) and module.hparams["model_name_or_path"] == self._model_name:
            for name in module.hub_options.keys() - self._processor_kwargs.keys():
                self._processor_kwargs[name] = module.hub_options[name]
                vars(self._configured).pop("encoder", None)  # in case it was loaded without them

    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    def _loaders(self) -> LoaderFactory:
        trainer = self._running_trainer()
        if self._latest is None or self._latest[0] is not trainer:
            launch = launch_of(trainer, self._data_parallel, self._configured.settings.context_parallel)
            run = Run(self._configured, launch, announce=rank_zero_info)
            run.feature_cache = self._feature_cache
            self._latest = trainer, LoaderFactory(run)
        return self._latest[1]

    def _loader(self, split: Split) -> Any:
        loader = self._loaders().loader(split)
        return loader if self._running_trainer() else as_data_loader(loader)

    def _splits(self, stage: str | None) -> list[Split]:
        has = self._configured.settings.has
        if stage is None:
            return [split for split in _SPLIT_OF_STAGE.values() if has(split)]
        return ["train", "val"] if stage == "fit" and has("val") else [_SPLIT_OF_STAGE[stage]]


def _launch_ahead(trainer: Trainer | None, context_parallel: int) -> Launch:
    """Return about the launch that a Trainer will have. One process may ask for it alone, unlike the real one."""
    if trainer is None:
        return Launch()
    ranks, limit = Ranks(count=max(trainer.world_size // context_parallel, 1)), trainer.limit_train_batches
    return Launch(ranks=ranks, accumulate_grad_batches=trainer.accumulate_grad_batches, limit_train_batches=limit)


def imagined_run(data: MultimodalDataModule, launch: Launch | None = None) -> Run:
    """Return the run that a Trainer would have with this data, for commands that look at it without training."""
    return Run(data._configured, launch or Launch())
