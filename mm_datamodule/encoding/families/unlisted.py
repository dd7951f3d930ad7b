"""Every model that has no family of its own: text models, and multimodal ones that nobody has vouched for."""

from collections.abc import Callable

from mm_datamodule.encoding import architecture, miniature
from mm_datamodule.encoding.families.base import Family
from mm_datamodule.encoding.families.stock import recording
from mm_datamodule.encoding.families.trial import difference
from mm_datamodule.encoding.support import MIX_UP_IMAGES_AND_VIDEOS, unsupported, why_unsupported
from mm_datamodule.errors import ConfigError

_GENERIC = 'with family="generic", nothing is known of how its media behave in a pack'


class Unlisted(Family):
    def packing_obstacle(self) -> str | None:
        if self.config is not None and (obstacle := architecture.recurrent_layers(self.config)):
            return obstacle
        if self.is_multimodal:
            return (
                f"no family is known for {self._name} (register_family adds one), so the samples of a pack might see "
                "each other"
            )
        return None if self.config is None else miniature.decoder_obstacle(self.config.get_text_config())

    def check_supported(self) -> None:
        if not self.is_multimodal and self.processor is self.tokenizer:
            return
        if reason := why_unsupported(self.config, self.processor):
            raise unsupported(self._name, reason)
        if not self.modalities and self.processed_kinds:
            raise unsupported(self._name, "the processor names no token that stands for an item in the text")

    def try_media(self, encode_some: Callable[[], object]) -> None:
        with recording() as calls:
            encode_some()
        by_kind = {kind: [call for call in calls if call.modality is one] for kind, one in self.modalities.items()}
        for kind, own in by_kind.items():
            if own and (reason := difference(self, own)):
                raise self._needs_a_family(f"{kind} items", reason)
        if self._name in MIX_UP_IMAGES_AND_VIDEOS and by_kind.get("image") and by_kind.get("video"):
            raise self._needs_a_family("images and videos", "the model cannot take both kinds in one batch")

    def _needs_a_family(self, tried: str, reason: str) -> ConfigError:
        return ConfigError(
            f"No family is known for {self._name}, and a trial on the data's {tried} shows that it needs one: "
            f"{reason}. Add one with register_family, or encode the rows yourself and pass a collator. If only "
            'batching fails, batching="pad" with micro_batch_size=1 works too. To train on items that '
            'are encoded one at a time in spite of this, set family="generic".'
        )

    @property
    def _name(self) -> str:
        return type(self.processor).__name__ if self.config is None else str(self.config.model_type)


class Generic(Unlisted):
    """What `family="generic"` chooses. The user vouches for the batches, so there is no trial."""

    def packing_obstacle(self) -> str | None:
        return _GENERIC if self.is_multimodal else super().packing_obstacle()

    def try_media(self, encode_some: Callable[[], object]) -> None:
        pass
