"""Whether a model can take packs whose samples share their first tokens."""

from typing import Any

import torch

from mm_datamodule.batching.collators import PackingCollator
from mm_datamodule.batching.trees import check_rules_take_trees
from mm_datamodule.encoding import miniature
from mm_datamodule.encoding.architecture import is_known_hybrid
from mm_datamodule.encoding.encoder import Encoder
from mm_datamodule.errors import ConfigError
from mm_datamodule.types.sample import Sample


def check_shareable(encoder: Encoder) -> None:
    """Raise, with the way out, unless a tree gives this encoder's model the results of each sample alone."""
    encoder.check_packable()
    check_rules_take_trees(encoder.rules)
    config: Any = encoder.config
    if config is None or is_known_decoder(config):
        return
    decoder = config.get_text_config()
    from mm_datamodule.model.attention import use_packed_attention  # imports modelling code, which takes seconds

    ids = torch.arange(5, 17)
    branch = torch.cat([ids[:6], ids[:4]])
    try:
        with miniature.miniature(decoder) as model:
            alone = model(input_ids=branch[None], use_cache=False).logits[:, 6:]
            use_packed_attention(model)
            tree = PackingCollator()([Sample({"input_ids": ids}), Sample({"input_ids": branch}, shared=6)])
            shared = model(**tree).logits[:, len(ids) :]
    except Exception as error:  # a model that cannot be checked is not known to be safe
        raise _refusal(f"a small {decoder.model_type} model failed to run a tree ({error!r})") from error
    if not miniature.agree(shared, alone):
        raise _refusal(f"a small {decoder.model_type} model gives other logits in a tree than alone")


def is_known_decoder(config: Any) -> bool:
    """Tell whether the tests run this language model. They run a family's own, but LLaVA and its kin take any."""
    decoder = config.get_text_config()
    is_familys_own = decoder is not config and type(decoder).__module__ == type(config).__module__
    return is_familys_own or decoder.model_type in miniature.KEEP_SAMPLES_APART or is_known_hybrid(decoder)


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"This model cannot share prefixes safely: {reason}. Turn share_prefixes off.")
