"""The data as the DataModule's settings describe it. Nothing here knows of ranks or of a Trainer."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Literal

from mm_datamodule.batching.collators import PackingCollator, PaddingCollator
from mm_datamodule.batching.label_logits import LabelLogits
from mm_datamodule.batching.loss_use import Objective
from mm_datamodule.encoding.encoder import EncodeOptions, Encoder
from mm_datamodule.encoding.options import exact_tokens_for
from mm_datamodule.errors import ConfigError
from mm_datamodule.index.fitting import LengthRules
from mm_datamodule.index.measure import OpenDataset
from mm_datamodule.index.noticed import NoticeLog
from mm_datamodule.index.selection import Selection, select_rows
from mm_datamodule.mixture import DatasetSpec, Registry, Share, resolve_mixture
from mm_datamodule.model.trees import check_shareable
from mm_datamodule.planning import PlanSettings, longest_sample
from mm_datamodule.run.settings import Batching, Collator, Settings, Split
from mm_datamodule.sources import open_source
from mm_datamodule.types.budgets import VideoBudget


class ConfiguredData:
    """Opens each split's datasets, and says how its samples are to be batched. All runs of a DataModule share one."""

    def __init__(self, settings: Settings, registry: Registry, load_encoder: Callable[[], Encoder]) -> None:
        self.settings, self.registry, self._load_encoder = settings, registry, load_encoder
        self.notice_log = NoticeLog()

    @cached_property
    def encoder(self) -> Encoder:
        return self._load_encoder()

    @cached_property
    def label_logits(self) -> LabelLogits | None:
        if not self.settings.label_logits_only:
            return None
        if not (label_logits := LabelLogits(self.encoder.config)).is_possible:
            raise ConfigError("This model does not take logits_to_keep with shift_labels. Turn label_logits_only off.")
        return label_logits

    @cached_property
    def batching(self) -> Batching:
        """The setting, except that pairs and rated answers are padded for a model that cannot take them as trees."""
        settings = self.settings
        if settings.objective != "sft" and settings.batching == "pack" and not settings.share_prefixes:
            encoder = self.encoder
            try:
                check_shareable(encoder)
            except ConfigError:
                return "bucket"
        return settings.batching

    def objective(self, split: Split) -> Objective:
        return "sft" if split == "predict" else self.settings.objective

    def has_groups(self, split: Split) -> bool:
        return self.objective(split) != "sft"

    @property
    def video_budget(self) -> VideoBudget:
        return self.settings.video.overriding(VideoBudget(max_tokens=self.settings.max_length // 2))

    def with_settings(self, settings: Settings) -> "ConfiguredData":
        return ConfiguredData(settings, self.registry, lambda: self.encoder)

    def streams(self, split: Split) -> bool:
        return self.settings.batching == "stream" and split != "predict"

    def selection(self, split: Split) -> Selection:
        """Return a split's rows, before any are held out. Its files are opened afresh, so that edits are noticed."""
        settings = self.settings
        if not settings.has(split):
            names = {"train": "mixture", "val": "val_mixture or val_fraction"}.get(split, f"{split}_mixture")
            raise ConfigError(f"There is no {split} data. Set {names}.")
        held_out = split not in settings.mixtures
        mixtures = self._resolve("train" if held_out else split, written_order=split != "train" or not settings.shuffle)
        specs = {term.dataset.name: term.dataset for _, shares in mixtures for share in shares for term in share.terms}
        datasets = {name: self.open_dataset(spec, split) for name, spec in specs.items()}
        if settings.val_fraction and split in ("train", "val"):
            for name in (name for name, dataset in datasets.items() if dataset.source.iterable):
                raise ConfigError(f"val_fraction cannot hold rows out of the iterable {name!r}. Use val_mixture.")
        selection = select_rows(mixtures, datasets)
        return selection if split == "train" else selection.each_once(whole=held_out)

    def _resolve(self, split: Split, *, written_order: bool) -> list[tuple[int, list[Share]]]:
        written = [(0, self.settings.mixtures[split]), *(self.settings.schedule if split == "train" else ())]
        beside = [mixture for _, mixture in written] if written[1:] else []
        return [
            (step, resolve_mixture(mixture, self.registry, written_order=written_order, beside=beside))
            for step, mixture in written
        ]

    def length_rules(self, split: Split) -> LengthRules:
        plan = self.plan_settings(split)
        return LengthRules(
            max_length=longest_sample(plan),
            overlong=self.settings.overlong,
            group_slots=plan.longest_pack if self.has_groups(split) and plan.batching == "pack" else None,
            separator=plan.separator,
        )

    def plan_settings(self, split: Split) -> PlanSettings:
        settings = self.settings
        batching = "pack" if self.batching == "stream" else self.batching
        if split == "predict" and batching == "pack":  # generate takes a row of the batch for each prompt
            batching = "bucket"
        if batching == "pack":
            self.encoder.check_packable()
        in_order = PlanSettings(
            batching=batching,
            max_length=settings.max_length,
            micro_batch_size=settings.micro_batch_size,
            max_media_tokens=settings.max_media_tokens,
            separator=self.encoder.rules.separator if batching == "pack" else 0,
            pad_to_multiple_of=settings.pad_to_multiple_of,
            cost=self.encoder.cost,
            shuffle=False,
        )
        if split != "train":
            return in_order
        return replace(
            in_order,
            shuffle=settings.shuffle,
            seed=settings.seed,
            balance_window=settings.balance_window,
            weight_by=settings.weight_by,
            temperature=settings.temperature,
            samples_per_epoch=settings.samples_per_epoch,
        )

    def collator(self, split: Split) -> Collator:
        settings, rules = self.settings, self.encoder.rules
        if settings.collator is not None:
            return settings.collator
        if self.plan_settings(split).batching == "pack":
            return PackingCollator(rules, pad_to_multiple_of=settings.pad_to_multiple_of)
        side: Literal["left", "right"] = "left" if split == "predict" else "right"
        return PaddingCollator(rules, pad_to_multiple_of=settings.pad_to_multiple_of, padding_side=side)

    def open_dataset(self, spec: DatasetSpec, split: Split) -> OpenDataset:
        settings, encoder = self.settings, self.encoder
        if self.has_groups(split) and encoder.train_on not in ("assistant", "last_answer"):
            raise ConfigError(
                f'train_on={encoder.train_on!r} is for objective="sft". Here, only the answers after the prompt are '
                "labelled. Leave train_on out."
            )
        if settings.overlong == "window" and encoder.train_on == "all":
            raise ConfigError(
                'overlong="window" repeats turns as context, and train_on="all" would train them again. Leave one out.'
            )
        if spec.ranking and settings.objective == "sft" and split != "predict":
            raise ConfigError(f'Dataset {spec.name!r} has `ranking`, so it holds pairs. Set objective="preference".')
        if "rewards" in spec.columns and settings.objective != "rated" and split != "predict":
            raise ConfigError(
                f'Dataset {spec.name!r} names a column of rewards or a kto_tag. Set objective="rated". To train on the '
                f"good answers alone, take it out of `columns` and add `filters: {{{spec.columns['rewards']}: true}}`."
            )
        if self.has_groups(split):
            spec = replace(spec, reads="rated" if settings.objective == "rated" else "pairs")
        elif settings.objective != "sft" or spec.ranking or "rewards" in spec.columns:
            spec = replace(spec, reads="prompts")
        source = open_source(spec, settings.cache_dir, tokenizer=encoder.tokenizer, processor=encoder.processor)
        if source.iterable and not self.streams(split):
            raise ConfigError(f'Dataset {spec.name!r} is iterable, so it cannot be indexed. Set batching="stream".')
        with_content = (settings.share_prefixes or self.has_groups(split)) and split != "predict"
        options = EncodeOptions(
            image=spec.image.overriding(settings.image),
            video=spec.video.overriding(self.video_budget),
            limits=spec.limits,
            prompt_only=split == "predict",
            with_content=with_content,
            augmented_in=spec.name if spec.augment and with_content else "",
            special_tokens=spec.special_tokens,
            end_token=spec.end_token,
            boxes=spec.boxes,
            exact_tokens=exact_tokens_for(settings.max_length, spec.min_length, spec.max_length),
            max_length=self.length_rules(split).max_length,
            overlong=settings.overlong,
        )
        return OpenDataset(source, encoder, options)
