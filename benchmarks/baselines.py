"""What a user would write with transformers alone. Nothing here comes from mm_datamodule."""

import json
from functools import cache
from itertools import islice

import torch
from PIL import Image


def read_rows(path, count=None):
    with open(path) as file:
        return [json.loads(line) for line in islice(file, count)]


def run_processor(processor, rows):
    """The stock processor's padded batch, or the stock tokenizer's."""
    texts = [processor.apply_chat_template(_messages(processor, row), tokenize=False) for row in rows]
    images = [Image.open(path) for row in rows for path in row.get("images", ())]
    media = {"images": images} if images else {}
    return dict(processor(text=texts, **media, padding=True, return_tensors="pt"))


def prompt_and_completion(processor, row):
    """Split a row's text before its last answer. The line break after the answer's end token is left out."""
    messages = _messages(processor, row)
    prompt = processor.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    whole = processor.apply_chat_template(messages, tokenize=False)
    return {"prompt": prompt, "completion": whole.removeprefix(prompt).removesuffix("\n")}


def sides_of(pair):
    """Return a preference row as two plain rows."""
    return [{"messages": pair["prompt"] + pair[side], "images": pair["images"]} for side in ("chosen", "rejected")]


def tokenize(processor, row):
    """Return a row's ids, with its last answer labelled. An image is a single token."""
    tokenizer = getattr(processor, "tokenizer", processor)
    texts = list(prompt_and_completion(processor, row).values())
    prompt, completion = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}


def with_image_tokens(processor, rows):
    """Return each row's ids, with the tokens of its one image, if it has one, as a negative number of that image's."""

    @cache
    def tokens_of(path):
        return processor(text=processor.image_token, images=[Image.open(path)], return_tensors="pt")[
            "input_ids"
        ].numel()

    sequences, numbers = [], {}
    for row in rows:
        ids = tokenize(processor, row)["input_ids"]
        for path in row.get("images", ()):
            place = ids.index(processor.image_token_id)
            ids[place : place + 1] = [numbers.setdefault(path, -1 - len(numbers))] * tokens_of(path)
        sequences.append(ids)
    return sequences


def _messages(processor, row):
    """Return a row's messages with text for a tokenizer, and with lists of parts for a processor."""
    if not hasattr(processor, "tokenizer"):
        return row["messages"]

    def parts(text):
        return [{"type": "image"}] * text.count("<image>") + [{"type": "text", "text": text.replace("<image>", "")}]

    return [{"role": message["role"], "content": parts(message["content"])} for message in row["messages"]]


class Padding:
    """Collates one-turn ChatML rows, with the answer and its end labelled."""

    def __init__(self, processor, *, mask=True):
        self.processor, self.mask = processor, mask
        tokenizer = getattr(processor, "tokenizer", processor)
        self.header = tokenizer.encode("<|im_start|>assistant\n")

    def __call__(self, rows):
        batch = run_processor(self.processor, rows)
        ids = batch["input_ids"]
        places = torch.arange(ids.shape[1])
        starts = (places * (ids == self.header[0])).amax(1, keepdim=True) + len(self.header)
        ends = batch["attention_mask"].sum(1, keepdim=True) - 1  # a line break follows the end of the turn
        batch["labels"] = ids.masked_fill((places < starts) | (places >= ends), -100)
        if not self.mask:  # under causal attention, no real token sees padding on its right
            del batch["attention_mask"]
        return batch | {"use_cache": False}


class WithoutMasks:
    """Drops the masks from another collator's right-padded batches, so that sdpa can use its fastest kernel.

    Under causal attention no real token sees the padding on its right, and SmolVLM's tiles have no padding.
    """

    def __init__(self, collate):
        self.collate = collate

    def __call__(self, rows):
        batch = {name: value for name, value in self.collate(rows).items() if not name.endswith("attention_mask")}
        if "image_grid_thw" in batch:  # the model works out M-RoPE's positions
            return batch
        count, width = batch["input_ids"].shape
        return batch | {"position_ids": torch.arange(width).repeat(count, 1)}  # TRL needs these or a mask


class Flattening:
    def __init__(self, tokenizer):
        from transformers import DataCollatorWithFlattening

        self.encode, self.flatten = Padding(tokenizer), DataCollatorWithFlattening()

    def __call__(self, rows):
        encoded = [self.encode([row]) for row in rows]
        samples = [{name: one[name][0].tolist() for name in ("input_ids", "labels")} for one in encoded]
        return self.flatten(samples) | {"use_cache": False}
