"""Loading a model's processor and config."""

import json

import pytest
import tokenizers
import transformers

from mm_datamodule.encoding.pretrained import load_processor_and_config


def test_a_published_mistral_tokenizer_splits_words_as_the_model_was_trained(tmp_path):
    words = {f"word{number}": number for number in range(100_001)}  # transformers mends only large vocabularies
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "word0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([tokenizers.pre_tokenizers.WhitespaceSplit()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
    tokenizer, _ = load_processor_and_config(str(tmp_path), None, {}, None)
    pieces = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("camelCase 12")
    assert [piece for piece, _ in pieces] == ["camel", "Case", " ", "1", "2"]


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_an_adapters_folder_gives_its_base_models_config_and_its_own_tokenizer(tmp_path, tiny_model, has_tokenizer):
    base = tiny_model("mistral")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    if has_tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(tmp_path)
    tokenizer, config = load_processor_and_config(str(tmp_path), None, {}, None)
    assert config.model_type == "mistral"
    assert ("<new>" in tokenizer.get_vocab()) == has_tokenizer
