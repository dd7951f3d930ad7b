"""Seeded JPEGs and JSONL rows. What is already in the scratch folder is used again."""

import json
import math
import random
import re
import string
from functools import cache

import numpy as np
from PIL import Image

from benchmarks import models, workloads
from mm_datamodule.storage.files import write_atomically

_TEXTURE_SIDE = 2048
_PROSE_WORDS = 500_000
_NEW_WORDS = 0.03
_PUNCTUATION = {"": 88, ",": 6, ".": 5, ".\n": 1}  # in percent


@cache
def _texture():
    """Noise with as much detail at every scale, which takes about as many bits a pixel as a photograph."""
    rng, size = np.random.default_rng(0), (_TEXTURE_SIDE, _TEXTURE_SIDE)
    total = np.zeros((*size, 3), np.float32)
    for side in (8, 32, 128, 512, 1024):
        total += np.asarray(Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize(size))
    return Image.fromarray((total / 5).astype(np.uint8))


def jpeg(scratch, width, height):
    path = scratch / "images" / f"{width}x{height}.jpg"
    if not path.exists():
        with write_atomically(path) as file:
            _texture().crop((0, 0, width, height)).save(file, "JPEG", quality=90)
    return str(path)


def photos(scratch, count):
    """Files of 0.3 to 2 megapixels, from 9:16 to 16:9, each of another size."""
    rng, sizes = np.random.default_rng(0), {}
    while len(sizes) < count:
        pixels, aspect = rng.uniform(0.3e6, 2e6), (16 / 9) ** rng.uniform(-1, 1)
        sizes[round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))] = None
    return [jpeg(scratch, *size) for size in sizes]


class Prose:
    """Text of a vocabulary's whole words under Zipf's law, so that a word is a token.

    With `varied`, some words have punctuation and some are made up anew for each text, as names and numbers are.
    Without those, whatever remembers words would soon know them all.
    """

    def __init__(self, tokenizer, *, varied=False):
        vocabulary = tokenizer.get_vocab()
        words = [token[1:] for token in sorted(vocabulary, key=vocabulary.get) if re.fullmatch("Ġ[A-Za-z]+", token)]
        weights = 1 / np.arange(10, len(words) + 10)
        self._random = random.Random(0)
        self._words = self._random.choices(words, weights, k=_PROSE_WORDS)
        self._new_share = _NEW_WORDS if varied else 0
        if varied:
            marks = self._random.choices(list(_PUNCTUATION), _PUNCTUATION.values(), k=_PROSE_WORDS)
            self._words = [word + mark for word, mark in zip(self._words, marks, strict=True)]

    def text(self, length):
        draw = self._random
        start = draw.randrange(_PROSE_WORDS - length)
        words = self._words[start : start + length]
        for _ in range(int(length * self._new_share + draw.random())):
            words[draw.randrange(length)] = "".join(draw.choices(string.ascii_lowercase, k=6))
        return " ".join(words)

    def row(self, turn_words, images=()):
        """A quarter of each turn is the question, and the rest is the answer."""
        messages = []
        for words in turn_words:
            asked = max(1, words // 4)
            messages.append({"role": "user", "content": self.text(asked)})
            messages.append({"role": "assistant", "content": self.text(max(1, words - asked))})
        messages[0]["content"] = "<image>" * len(images) + messages[0]["content"]
        return {"messages": messages, "images": list(images)} if images else {"messages": messages}


def write_rows(path, rows):
    with write_atomically(path) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in rows)
    return str(path)


def conversations(scratch, count, *, turns=1, files=0, shorter=1):
    """A JSONL file. A turn is as long as a caption of the workloads, ÷ `shorter`; with `files`, a row has a photo."""
    path = scratch / "rows" / f"{count}-rows-{turns}-turns-{files}-files-{shorter}.jsonl"
    if path.exists():
        return str(path)
    captions = workloads.make("tile", count * turns)
    lengths = ((captions.lengths - captions.media_tokens) // shorter).reshape(count, turns).tolist()
    prose, images = Prose(models.stand_in_tokenizer(), varied=True), photos(scratch, files)
    return write_rows(path, (prose.row(row, [images[n % files]] if files else []) for n, row in enumerate(lengths)))
