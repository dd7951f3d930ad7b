"""A pack that ranks split between them has the loss and gradients that the stock model gives its samples alone."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers as hf

from mm_datamodule import PackingCollator, batch_loss, sample_log_probs, use_packed_attention
from mm_datamodule.batching.batch_info import BatchInfo, SampleInfo
from mm_datamodule.encoding.rules import BatchRules
from mm_datamodule.errors import ConfigError, DataError
from mm_datamodule.model import chunked_loss
from mm_datamodule.model.compiling import compile_layers
from mm_datamodule.model.context_parallel import check_splittable
from mm_datamodule.types.sample import Sample
from tests import tiny
from tests.encoding.oracle import OPTIONS, chat, encoder_of, gradients, image, summed_loss
from tests.memory import peak_bytes
from tests.model.trees import alone, relative_error, samples_of
from tests.processes import on_ranks
from tests.tiny.hybrids import text_model
from tests.tiny.parts import decoder_for

TEXT = decoder_for(tiny.build("llama")[1], head_dim=8)
DECODERS = {
    "one key head": ("llama", {"num_attention_heads": 4, "num_key_value_heads": 1}),
    "nine heads in three groups": ("qwen3", {"num_attention_heads": 9, "num_key_value_heads": 3}),
    "soft-capping": ("gemma2", {"attn_logit_softcapping": 1.0, "sliding_window": 4, "num_attention_heads": 4}),
    "a router's loss": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}),
}
TEXT_CASES = [*DECODERS, "qwen3_next", "lfm2", "fewer tokens than ranks", "no labels", "chunks", "compiled"]


def batch_and_info(samples, ranks, rules=None):
    collator = PackingCollator(rules)
    counts = [{"tokens": len(one), "label_tokens": one.label_tokens} for one in samples]
    infos = tuple(SampleInfo(dataset="", index=0, file="rows", row=1, **own) for own in counts)
    starts = tuple(collator.segments(samples)[0])
    info = BatchInfo(samples=infos, slots=0, cost=0, starts=starts, context_parallel=ranks)
    return collator.rules.finish(collator(samples)), info


def mean_gradients(model, loss):
    """As DDP would leave them."""
    dist.all_reduce(total := gradients(model, loss))
    return total / dist.get_world_size()


def prepared(model, checkpointing=False):
    use_packed_attention(model)
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return model.train(checkpointing)


def _family_errors(family, ranks, tree):
    logits, loss, gradient = alone(family)
    samples = [sample if tree else replace(sample, shared=0) for sample in samples_of(family)]
    batch, info = batch_and_info(samples, ranks, encoder_of(family).rules)
    model = prepared(tiny.build(family)[0], checkpointing=not tree)
    if tree:
        split = batch_loss(model, batch, info)
        return relative_error(split, loss), relative_error(mean_gradients(model, split), gradient)
    expected = torch.stack([-summed_loss(own, s.tokens["labels"]) for own, s in zip(logits, samples, strict=True)])
    found = sample_log_probs(model, batch, info)
    split = mean_gradients(model, -found.sum() / info.label_tokens)
    return relative_error(found, expected), relative_error(split, gradient)


def _against_unsplit(model, batch, info):
    """Other tests show that the unsplit pack equals its samples alone."""
    whole = batch_loss(model, batch, replace(info, context_parallel=1))
    expected, split = gradients(model, whole), batch_loss(model, batch, info)
    found = mean_gradients(model, split)
    return abs(split - whole).item(), float((found - expected).norm() / expected.norm().clamp(min=1e-9))


def _text_errors(case, ranks):
    torch.manual_seed(0)
    kind, changes = DECODERS.get(case, ("llama", {}))
    config = hf.AutoConfig.for_model(kind, **TEXT | changes)
    model = prepared(
        text_model(case) if case in ("qwen3_next", "lfm2") else hf.AutoModelForCausalLM.from_config(config)
    )
    samples = samples_of("llama")
    if case == "fewer tokens than ranks":
        samples = [Sample({"input_ids": torch.tensor([5, 6]), "labels": torch.tensor([-100, 6])})]
    if case == "no labels":
        samples = [Sample({"input_ids": torch.arange(5, 10), "labels": torch.full((5,), -100)})]
    if case == "compiled":
        compile_layers(model, "eager")
    with pytest.MonkeyPatch.context() as patch:
        if case == "chunks":
            patch.setattr(chunked_loss, "CHUNK_LOGITS", 2 * config.vocab_size)
        return _against_unsplit(model, *batch_and_info(samples, ranks))


def _one_image_errors(family, ranks):
    encoder = encoder_of(family)
    sample = encoder.encode(chat([image(32, 32), "What is it?"], "a"), OPTIONS)
    return _against_unsplit(prepared(tiny.build(family)[0]), *batch_and_info([sample], ranks, encoder.rules))


def _activations(ranks):
    """Returns the peak of a split step as a share of a whole one's, on a video of 16,000 tokens and its caption."""
    model_class, config, _ = tiny._parts("qwen3_vl")
    config = type(config).from_dict(config.to_dict())
    config.text_config.num_hidden_layers, config.text_config.intermediate_size = 2, 128
    config.vision_config.patch_size = 4
    model = prepared(model_class._from_config(config))
    ids = torch.cat([torch.full((15_600,), config.video_token_id), torch.arange(400)])
    sample = Sample({"input_ids": ids, "labels": ids.masked_fill(ids == config.video_token_id, -100)})
    batch, info = batch_and_info([sample], ranks)
    batch |= {"pixel_values_videos": torch.ones(62_400, 96), "video_grid_thw": torch.tensor([[975, 8, 8]])}
    split = peak_bytes(lambda: batch_loss(model, batch, info).backward())
    model.zero_grad()
    whole = replace(info, context_parallel=1)
    return split, None if dist.get_rank() else peak_bytes(lambda: batch_loss(model, batch, whole).backward())


def _refusals(ranks):
    batch, info = batch_and_info(samples_of("llama"), ranks)
    with pytest.raises(ConfigError, match="use_packed_attention"):
        batch_loss(tiny.build("llama")[0], batch, info)
    batch, info = batch_and_info(samples_of("llama")[: 2 + dist.get_rank()], ranks)
    with pytest.raises(DataError, match="different tokens") as error:
        batch_loss(prepared(tiny.build("llama")[0]), batch, info)
    return str(error.value)


def _all_cases(cases):
    dist.init_process_group("gloo")
    return {(run.__name__, *rest): run(*rest) for run, *rest in cases}


ON_TWO = [
    *((_family_errors, family, 2, True) for family in tiny.FAMILIES),
    *((_family_errors, family, 2, False) for family in ("qwen3_vl", "qwen3_5", "gemma3", "smolvlm")),
    *((_one_image_errors, family, 2) for family in ("qwen2_5_vl", "qwen3_vl", "llava", "gemma4", "mistral3")),
    *((_text_errors, case, 2) for case in TEXT_CASES),
]
ON_THREE = [(_family_errors, "qwen3_vl", 3, True), *((_text_errors, case, 3) for case in TEXT_CASES[:-1])]


@pytest.fixture(scope="module")
def results():
    two = on_ranks(_all_cases, [*ON_TWO, (_activations, 2), (_refusals, 2)], timeout=400)
    return {2: two, 3: on_ranks(_all_cases, ON_THREE, ranks=3)}


@pytest.mark.slow
@pytest.mark.timeout(600)
class TestOnRanks:
    def test_losses_and_gradients_are_those_of_one_process(self, results):
        found = {case: errors for ranks in results.values() for own in ranks for case, errors in own.items()}
        errors = {case: found[case] for case in ((run.__name__, *rest) for run, *rest in ON_TWO + ON_THREE)}
        assert {case: own for case, own in errors.items() if not all(error < 1e-4 for error in own)} == {}

    def test_each_of_two_ranks_holds_at_most_60_percent_of_the_activations(self, results):
        (first, whole), (second, _) = (own["_activations", 2] for own in results[2])
        print(f"{first / whole:.1%} and {second / whole:.1%} of {whole / 1e6:.0f} MB")
        assert max(first, second) <= 0.6 * whole

    def test_ranks_with_unlike_batches_all_stop_and_name_their_rows(self, results):
        assert all("rows, row 1" in own["_refusals", 2] for own in results[2])


def encoder_for(kind, **changes):
    return SimpleNamespace(config=hf.AutoConfig.for_model(kind, **TEXT | changes), rules=BatchRules())


def test_a_model_that_is_not_known_is_tried_and_accepted():
    assert check_splittable(encoder_for("olmo2"), 100) is None


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gpt_oss", {"num_local_experts": 4}, "s_aux"),
        ("llama4_text", {"num_local_experts": 2, "no_rope_layers": [0, 1]}, "other logits"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "past 16,384 tokens"),
    ],
)
def test_a_model_that_would_be_split_wrongly_is_refused(kind, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        check_splittable(encoder_for(kind, **changes), 20_000)
