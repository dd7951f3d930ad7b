"""Runs the tokenizer. It reads escaped control tokens as ordinary text, and as little as it can of a long text."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from mm_datamodule.encoding.text.tokenised import TokenisedText
from mm_datamodule.errors import BadSampleError, ConfigError
from mm_datamodule.types.budgets import Limits

Span: TypeAlias = tuple[int, int]  # half-open

# A control token is escaped by putting these two characters, which Unicode never assigns, inside it. A tokenizer looks
# for control tokens before it normalises, so one whose normaliser deletes them sees the original as ordinary text.
BREAK = "\ufdd0\ufdef"
# No token reaches across these two characters, and they are no token themselves. They part a prompt from its answer.
SEAM = "\ufdd2\ufdef"
SHORT_TEXT = 2**16  # characters; a text up to this length is always tokenised whole
_MARGIN = 1024  # tokens
_MAX_REMEMBERED = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaTokens:
    """A media item's tokens, stored so that the tokenizer never has to read the long runs in the middle.

    For `<start><pad><pad><pad><end>`, the tokenizer sees the short text `<start><end>`, and three `<pad>` are inserted
    afterwards. That is exact, because what lies between two control tokens cannot merge with the text around them.
    """

    short_text: str
    anchor: int  # where the first control token is in `short_text`; the omitted tokens belong after it
    ids: NDArray[np.int64]  # the omitted tokens are each of `ids`, repeated `counts` times
    counts: NDArray[np.int64]
    omitted: int  # the sum of `counts`
    length: int  # the tokens of the whole item when it is tokenised alone
    gap: str = ""  # plain text that the processor puts after the item, such as a space


_NONE = np.zeros(0, np.int64)
NO_TOKENS = MediaTokens(short_text="", anchor=-1, ids=_NONE, counts=_NONE, omitted=0, length=0)


class TextTokenizer:
    """Wraps a tokenizer's Rust backend. The control tokens are its special tokens and the given `markers`."""

    def __init__(self, tokenizer: Any, markers: Iterable[str]) -> None:
        self._backend = backend_of(tokenizer)
        added = self._backend.get_added_tokens_decoder()
        self.controls = {token.content for token in added.values() if token.special and token.content.strip()}
        self.controls.update(markers)
        self._control_ids = {number for number, token in added.items() if token.content in self.controls}
        self._control_run = re.compile(f"({any_of(self.controls).pattern})\\1*")
        self._is_bpe = isinstance(self._backend.model, models.BPE)
        self._merges = lru_cache(_MAX_REMEMBERED)(self._changes_tokens)
        probe = self._backend.encode("a")
        self.start_ids: list[int] = probe.ids[: probe.special_tokens_mask.index(0)] if probe.tokens else []

    def encode(self, texts: Sequence[str]) -> list[TokenisedText]:
        """Tokenise whole texts, which is faster for many at once."""
        _reset(self._backend)
        usual = [text for text in texts if not _is_marked(text)]
        if len(usual) > 1:
            encodings = iter(self._backend.encode_batch(usual, add_special_tokens=False))
        else:  # this call starts no threads, and a loader's worker must not start any
            encodings = (self._backend.encode(text, add_special_tokens=False) for text in usual)
        return [
            self._encode_marked(text) if _is_marked(text) else TokenisedText(next(encodings), len(text), len(text))
            for text in texts
        ]

    def merges_at(self, text: str, place: int) -> bool:
        """Whether a line break at `place` would join the text on both sides into one token, as two line breaks do."""
        around = text[max(place - 1, 0) : place + 1]
        if "\n" not in around or not around[1:].isspace():
            return False
        return self._merges(text[max(place - 32, 0) : place], text[place : place + 4])

    def encode_start(self, text: str, tokens: int, limits: Limits) -> TokenisedText:
        """Tokenise enough of a text for its first `tokens` tokens to be those of the whole text.

        A cut in the text changes only the tokens just before it, so we read on until the wanted ones are well clear.
        """
        wanted, most = tokens + _MARGIN, limits.max_tokenised_characters
        read = max(SHORT_TEXT, 5 * wanted)
        while True:
            read = min(read, len(text), most)
            [start] = self.encode([text[:read]])
            encoding, count = start.encoding, len(start.encoding)
            # A BPE merge looks at neighbours only. Other models split a whole word at once, so the word must be over.
            if read == len(text) or (
                count >= wanted
                and (self._is_bpe or encoding.token_to_word(tokens) != encoding.token_to_word(count - 1))
            ):
                return TokenisedText(encoding, read, len(text), start.seams)
            if read == most:
                raise BadSampleError(
                    f"its text has {len(text):,} characters, and the dataset's limits.max_tokenised_characters is "
                    f"{most:,}, which is too few to reach token {tokens:,}. Split the row, or raise that limit."
                )
            read = max(2 * read, int(1.1 * read * wanted / max(1, count)))

    def check_escaped(self, text: str, tokens: TokenisedText) -> None:
        """Refuse a text in which an escaped token still became a control token, as happens in a few vocabularies."""
        if BREAK in text:
            ids = tokens.ids
            for found in re.compile(BREAK).finditer(text, 1, tokens.read):
                token = tokens.first_token(found.start() - 1)
                # A break also follows each text part that is next to a spelling, and such a part may end in a token.
                if ids[token] in self._control_ids and token == tokens.first_token(found.end()):
                    raise cannot_be_text(str(self._backend.id_to_token(ids[token])))

    def media_tokens(self, text: str) -> MediaTokens:
        runs = list(self._control_run.finditer(text))
        encoding = self.encode([self._control_run.sub(r"\1", text)])[0].encoding
        places = [place for place, number in enumerate(encoding.ids) if number in self._control_ids]
        if not runs or len(places) != len(runs):
            raise ConfigError(
                f"The processor writes {text[:60]!r} for media, but the tokenizer lacks those tokens. Use the "
                "tokenizer that belongs to the processor, or add them to yours as special tokens."
            )
        counts = np.ones(len(encoding), np.int64)
        counts[places] = [len(run[0]) // len(run[1]) for run in runs]
        length = int(counts.sum())
        counts[list({places[0], places[-1]})] -= 1
        first, last, core = runs[0], runs[-1], slice(places[0], places[-1] + 1)
        return MediaTokens(
            short_text=text[: first.end(1)] + (last[1] if last is not first else "") + text[last.end() :],
            anchor=first.start(),
            ids=np.array(encoding.ids[core], np.int64),
            counts=counts[core],
            omitted=int(counts[core].sum()),
            length=length,
        )

    def _changes_tokens(self, before: str, after: str) -> bool:
        alone, joined = (self.encode([text])[0].ids for text in (before, before + after))
        return joined[: len(alone)] != alone

    def _encode_marked(self, text: str) -> TokenisedText:
        encoding = self._escaping_backend.encode(text, add_special_tokens=False)
        seam = self._escaping_backend.token_to_id(SEAM)
        seams = [place for place, number in enumerate(encoding.ids) if number == seam]
        return TokenisedText(encoding, len(text), len(text), seams)

    @cached_property
    def _escaping_backend(self) -> Tokenizer:
        state = json.loads(self._backend.to_str())
        delete = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [delete, *filter(None, [state["normalizer"]])]}
        for token in state["added_tokens"]:
            token["normalized"] &= token["content"] not in self.controls
        backend = Tokenizer.from_str(json.dumps(state))
        backend.add_special_tokens([SEAM])
        return backend


def backend_of(tokenizer: Any) -> Tokenizer:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not isinstance(backend, Tokenizer):
        raise ConfigError(
            f"Labels need the offsets of a tokenizer built on the tokenizers library, and {type(tokenizer).__name__} "
            "is not. Pass one that is as processor=."
        )
    _reset(backend)
    return backend


def cannot_be_text(spelling: str) -> BadSampleError:
    return BadSampleError(
        f"the text spells a special token, and the tokenizer has no way to write {spelling} as plain text. Remove it "
        "from the row."
    )


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `strings`, and never matches if there are none."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def _is_marked(text: str) -> bool:
    return BREAK in text or SEAM in text


def _reset(backend: Tokenizer) -> None:
    """Undo the settings that transformers left on the backend. It sets them again before each call of its own."""
    if backend.truncation is not None:
        backend.no_truncation()
    if backend.padding is not None:
        backend.no_padding()
    backend.encode_special_tokens = False
