"""The training benchmark's sides. Each function trains for all rounds, and reports to a `turns.Side`."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader
from transformers import PrinterCallback, TrainerCallback

from benchmarks import baselines, data, measuring, models
from benchmarks.tasks import TURNS, Size
from mm_datamodule import FineTuner, MultimodalDataModule, PreferenceTuner

_LEARNING_RATE = 2e-5
_LORA = {"r": 16, "lora_alpha": 32}  # on all the language model's linear layers
_LONGEST_SAMPLE = 8192  # what the models have positions for


@dataclass(frozen=True, kw_only=True)
class Job:
    """What all sides of a comparison have in common."""

    folder: str  # of the model
    processor: Any
    rows: list[dict]
    size: Size
    epochs: int
    device: str
    scratch: Path
    lora: bool = False
    max_steps: int = -1
    cudnn_attention: bool = False
    model_is_loaded: Callable = bool  # a whole job's clock starts here


def prepare_process(cudnn_attention):
    measuring.use_one_thread()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer that is made
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="lightning")
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


class _Reporter(Callback):
    def __init__(self, side):
        self.side = side

    def on_train_start(self, trainer, module):
        self.side.training_begins(trainer.optimizers[0])

    def on_train_epoch_start(self, trainer, module):
        self.side.epoch_begins()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.side.batch_begins(batch["labels"])

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.side.step_ends()

    def on_train_epoch_end(self, trainer, module):
        self.side.epoch_ends()


def _fit(job, side, module, source):
    Trainer(
        accelerator=job.device,
        devices=1,
        precision="bf16-mixed" if job.device == "cuda" else "32-true",
        max_epochs=job.epochs,
        max_steps=job.max_steps,
        callbacks=[_Reporter(side)],
        **measuring.TRAINER_FLAGS,
    ).fit(module, source)


def fine_tuner(job, side, **options):
    tuner(job, side, our_data(job, **options))


def tuner(job, side, make_data, **options):
    kind = PreferenceTuner if make_data.keywords.get("objective") == "preference" else FineTuner
    lora, weights = _LORA if job.lora else None, {"dtype": models.weights_dtype(job.device)}
    module = kind(job.folder, learning_rate=_LEARNING_RATE, lora=lora, model_kwargs=weights, **options)
    job.model_is_loaded()
    _fit(job, side, module, make_data())


def our_data(job, *, train_on="last_answer", **options):
    """Return what makes our DataModule, with packs of the size that gives as many steps as the baselines take."""
    rows = job.rows[TURNS - 1 :: TURNS] if train_on == "each_answer" else job.rows
    path = data.write_rows(job.scratch / "rows" / f"training-{train_on}.jsonl", rows)

    def datamodule(budget, accumulation):
        micro_batch_size = math.ceil(budget / _LONGEST_SAMPLE)
        return partial(
            MultimodalDataModule,
            job.folder,
            processor=job.processor,
            mixture=path,
            max_length=budget // micro_batch_size,
            micro_batch_size=micro_batch_size,
            global_batch_size=micro_batch_size * accumulation,
            train_on=train_on,
            overlong="raise",
            on_bad_sample="raise",
            num_workers=job.size.workers,
            cache_dir=job.scratch / "cache",
            dtype="bfloat16" if job.device == "cuda" else None,
            **options,
        )

    packs = len(datamodule(job.size.pack, 1)().train_dataloader())
    accumulation = math.ceil(packs / job.size.steps)
    steps, budget, too_small, too_large = math.ceil(packs / accumulation), job.size.pack, 0, job.size.pack + 1
    while steps != job.size.steps and too_large - too_small > 1:
        too_small, too_large = (budget, too_large) if steps > job.size.steps else (too_small, budget)
        budget = (too_small + too_large) // 2
        steps = len(datamodule(budget, accumulation)().train_dataloader()) // accumulation
    return datamodule(budget, accumulation)


class _StockModule(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=_LEARNING_RATE, weight_decay=0.0, fused=True)


def stock_model(job, side, *, collator, shuffle):
    """Train the stock model under Lightning, from a plain DataLoader."""
    loader = DataLoader(
        job.rows,
        job.size.step,
        shuffle,
        collate_fn=collator(job.processor),
        num_workers=job.size.workers,
        persistent_workers=job.size.workers > 0,
        pin_memory=job.device == "cuda",
        generator=torch.Generator().manual_seed(0),
    )
    _fit(job, side, _StockModule(models.load(job.folder)), loader)


class _TrlReporter(TrainerCallback):
    def __init__(self, side):
        self.side = side

    def on_train_begin(self, *_, model, optimizer, **__):
        self.side.training_begins(optimizer.optimizer)
        model.register_forward_pre_hook(self._note_labels, with_kwargs=True)

    def _note_labels(self, model, args, batch):
        if torch.is_grad_enabled():  # under LoRA, the same model is also the reference
            self.side.batch_begins(batch["labels"])

    def on_epoch_begin(self, *_, **__):
        self.side.epoch_begins()

    def on_step_end(self, *_, **__):
        self.side.step_ends()

    def on_epoch_end(self, *_, **__):
        self.side.epoch_ends()


def _trl_options(job):
    size, cuda = job.size, job.device == "cuda"
    batch = size.trl_batch or size.step
    return dict(
        output_dir=job.scratch / "trl",
        num_train_epochs=job.epochs,
        max_steps=job.max_steps,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=size.step // batch,
        train_sampling_strategy="sequential",  # the rows are already in the order of a large length-grouped epoch
        max_length=None,
        # Its "auto" pads to 128 for cuDNN's attention, which makes a new plan for every shape.
        pad_to_multiple_of="auto" if cuda and torch.backends.cuda.cudnn_sdp_enabled() else None,
        use_cpu=not cuda,
        bf16=cuda,
        activation_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=_LEARNING_RATE,
        max_grad_norm=0.0,
        dataloader_num_workers=size.workers,
        dataloader_persistent_workers=size.workers > 0,
        dataloader_pin_memory=cuda,
        accelerator_config={"non_blocking": cuda},
        logging_strategy="no",
        logging_nan_inf_filter=False,  # it waits for the device at every micro-batch
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def _trl_model(job):
    model = models.load(job.folder, models.weights_dtype(job.device))
    if not job.lora:
        return model
    import peft

    decoder = set(model.get_decoder().modules())
    linear = [name for name, part in model.named_modules() if part in decoder and isinstance(part, torch.nn.Linear)]
    return peft.get_peft_model(model, peft.LoraConfig(**_LORA, target_modules=linear))


def _without_masks(model, args, batch):
    """A hook for where TRL's own code reads the mask, so that the collator must keep it."""
    return args, baselines.WithoutMasks(dict)(batch)


def sft_trainer(job, side):
    """Train with TRL's SFTTrainer, in the fastest setting that is correct without flash-attn.

    Its packing is left off, since under sdpa that takes a dense mask and is slower than batches of like length.
    """
    import datasets
    import trl

    model = _trl_model(job)
    job.model_is_loaded()
    if "images" in job.rows[0]:
        rows = [baselines.prompt_and_completion(job.processor, row) | {"images": row["images"]} for row in job.rows]
        dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    else:
        dataset = datasets.Dataset.from_list([baselines.tokenize(job.processor, row) for row in job.rows])
    config = trl.SFTConfig(**_trl_options(job), dataset_kwargs={"skip_prepare_dataset": True})
    trainer = trl.SFTTrainer(
        model,
        config,
        train_dataset=dataset,
        processing_class=job.processor,
        callbacks=[_TrlReporter(side)],
    )
    if "images" in job.rows[0]:
        trainer.model.register_forward_pre_hook(_without_masks, with_kwargs=True)
    else:
        trainer.data_collator = baselines.WithoutMasks(trainer.data_collator)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def dpo_trainer(job, side):
    """Train with TRL's DPOTrainer. It refuses to compute the reference ahead for images, so it does so at each step."""
    import datasets
    import trl

    def as_text(row):
        chosen, rejected = (baselines.prompt_and_completion(job.processor, one) for one in baselines.sides_of(row))
        answers = {"chosen": chosen["completion"], "rejected": rejected["completion"]}
        return {"prompt": chosen["prompt"], "images": row["images"], **answers}

    model, reference = _trl_model(job), None if job.lora else _trl_model(job).requires_grad_(False)
    job.model_is_loaded()
    dataset = datasets.Dataset.from_list(list(map(as_text, job.rows)))
    trainer = trl.DPOTrainer(
        model,
        reference,
        trl.DPOConfig(**_trl_options(job)),
        train_dataset=dataset.cast_column("images", datasets.List(datasets.Image())),
        processing_class=job.processor,
        callbacks=[_TrlReporter(side)],
    )
    for model in filter(None, (trainer.model, trainer.ref_model)):
        model.register_forward_pre_hook(_without_masks, with_kwargs=True)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
