"""Other models' media placeholders, as rows spell them when they were written for those models.

A question may hold `<|vision_start|><|image_pad|><|vision_end|>`, `<|image_1|>` or `<img>a.jpg</img>`. Each becomes a
slot or an item where the row has media for it. In a row with no such media it makes the row bad, unless the
question only talks about it. Any other that stays text is reported.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from mm_datamodule.sources.dialects.turns import ReadOptions, Slot, Turn, kinds_in_parts, split_text
from mm_datamodule.sources.fields.media_values import media_in
from mm_datamodule.sources.fields.tracked_row import TrackedRow
from mm_datamodule.sources.fields.vocabulary import TAG
from mm_datamodule.types.conversation import MediaItem, MediaKind
from mm_datamodule.types.notices import Notice
from mm_datamodule.types.text import yaml_list

_WORD = "(?:image|img|video|vid|audio|sound|speech|vision|media)"
_BAR = "[|\uff5c]?"  # DeepSeek's bars are full-width
# The tokens that open and close an item.
_OPEN = rf"<{_BAR}(?:{_WORD}_(?:start|bos|begin)|(?:start|begin)_of_{_WORD}){_BAR}>|<(?:im|so)_start>"
_CLOSE = rf"<{_BAR}(?:{_WORD}_(?:end|eos)|end_of_{_WORD}){_BAR}>|<(?:im|so)_end>|\[img_end\]"
# The token for an item, which is repeated once a processor has expanded it.
_ITEM = (
    rf"<{_BAR}_*{_WORD}(?:[_ -]?(?:pad|placeholder|soft_token|token|patch|context|here|\d{{1,6}}))?_*{_BAR}>"
    r"|<im_patch>|(?-i:\[IMG\])|(?<![\w)])\[(?:img|image|video|audio)(?:[_ -]?\d{1,6})?\](?!\()"
)
_PLACEHOLDER = re.compile(
    rf"(?=[<\[(])(?:\(<(?:image|video|audio)>\./</(?:image|video|audio)>\)"  # MiniCPM
    r"|<\|media_(?:start|begin)\|>\w{0,9}<\|media_content\|>(?:<\|media_pad\|>)++<\|media_end\|>"  # Kimi
    r"|<\|?fim_prefix\|?>(?:<\|img\|>)++<\|?fim_suffix\|?>"  # Aria
    r"|<fake_token_around_image>(?:<global-img>)?(?:<image>)++<fake_token_around_image>"  # Idefics
    r"|<\|img\|>(?:<\|imgpad\|>)++<\|endofimg\|>"  # dots
    rf"|<(?P<tag>img|image|video|audio)>(?:(?:{_ITEM})++|(?P<path>[^<>\n]*+))</(?P=tag)>"  # Qwen-VL, InternVL
    rf"|(?:{_OPEN})(?:(?:{_ITEM}|<\|endoftext\|>)++|(?P<wrapped_path>[^<>\n]*+))(?:{_CLOSE})"
    r"|(?:\[img\]|\[img_break\])++\[img_end\]|<start_of_(?:image|audio)>"  # Pixtral, Gemma
    rf"|{_ITEM}"
    # What only looks like a placeholder, or like a piece of one.
    rf"|(?P<unknown><{_BAR}(?=[\w\u2581 -]{{1,40}}{_BAR}>)"
    rf"(?:(?<=[|\uff5c])|(?=\w*[_\u2581]))[\w\u2581 -]*?(?<![a-z]){_WORD}(?![a-z])[^>]*+>))",
    re.IGNORECASE,
)
_MEDIA_WORD = re.compile("image|img|im_patch|vid|audio|sound|speech|vision|media", re.IGNORECASE)
_KINDS: dict[MediaKind, re.Pattern[str]] = {
    "video": re.compile("vid", re.IGNORECASE),
    "audio": re.compile("audio|sound|speech|so_start", re.IGNORECASE),
    "image": re.compile("image|img|im_patch", re.IGNORECASE),
}
# Within a line, these are more likely to be code or prose.
_AMBIGUOUS = re.compile(r"<img>|\[[A-Za-z][a-z]+\]|<[A-Z][a-z]+>")
_TYPE_ARGUMENT = re.compile(r"(?<=[A-Za-z])<[A-Z][a-z]+>")  # as in List<Image>
# Markdown's image, and HTML's where a question begins with it.
_LINKED_IMAGE = re.compile(r"!\[[^\[\]\n]{0,200}\]\([^()\s]|\A<img\s+src=")
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*+`", re.DOTALL)
_TALK_ABOUT_A_TAG = re.compile(r"""["']|\s(?:html\s)?(?:tag|element|token|placeholder|component)s?\b""", re.IGNORECASE)
# No model's placeholder, but what a person or a prompt template may write for one. It counts only beside media.
_NOUN = "pic|picture|photo|\u56fe\u7247|\u56fe\u50cf"
_NUMBERED = r"s?(?:[_ -]?(?:\d{1,6}|here|placeholder|token))?"
MADE_UP_PLACEHOLDER = re.compile(
    rf"\{{(?<!\\begin\{{)(?<!\\end\{{) ?(?:{_WORD}|{_NOUN}|figure|screenshot){_NUMBERED} ?\}}"
    rf"|<\|?(?:{_NOUN}|fig|figure|screenshot|frame|clip){_NUMBERED}\|?>|\[(?:{_NOUN}){_NUMBERED}\]",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\d{1,6}")


def may_spell_placeholders(turns: Sequence[Turn]) -> bool:
    """Quickly tell apart the usual row, whose questions have no bracket but those of <image>."""
    for turn in turns:
        if turn.role != "assistant":
            for text in turn.texts():
                has_bracket = "[" in text or text.count("<") != text.count("<image>")
                if has_bracket and ("![" in text or _MEDIA_WORD.search(text)):
                    return True
                if (has_bracket or "{" in text) and MADE_UP_PLACEHOLDER.search(text):
                    return True
    return False


def read_inline_media(turns: Sequence[Turn], row: TrackedRow, options: ReadOptions) -> None:
    """Replace each placeholder that holds a path, such as <img>a.jpg</img>, with that item."""

    def item(match: re.Match[str]) -> MediaItem | None:
        path = (match["path"] or match["wrapped_path"] or "").strip()
        found = next(media_in(path), None)
        kind = found.kind if found else "image" if match["tag"] == "img" and "://" in path else None
        if kind is None or _spelling(match) in row.ignore:
            return None
        return options.media.item(_kind(match[0].partition(">")[0]) or kind, path, row)

    for turn in turns:
        if turn.role == "user":
            turn.parts = [piece for part in turn.parts for piece in split_text(part, _PLACEHOLDER, item)]


def mark_slots(turns: Sequence[Turn], listed: Mapping[MediaKind, Sequence[MediaItem]], row: TrackedRow) -> None:
    """Replace placeholders with slots, for the listed kinds whose items have no place yet."""
    prompts = [turn for turn in turns if turn.role != "assistant"]
    in_parts = kinds_in_parts(turns)
    tagged = [_kind(match[0]) for match in _matches(prompts) if TAG.fullmatch(match[0])]
    if "image" not in listed:  # LLaVA's video datasets mark the video with <image>
        tagged = ["video" if kind == "image" else kind for kind in tagged]
    tagged += [part.kind for turn in prompts for part in turn.parts if isinstance(part, Slot)]
    unplaced = [kind for kind in listed if kind not in in_parts and tagged.count(kind) < len(listed[kind])]

    def slot(match: re.Match[str]) -> Slot | None:
        if match["unknown"] or match["path"] or match["wrapped_path"] or TAG.fullmatch(match[0]):
            return None
        before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 1]
        if _AMBIGUOUS.fullmatch(match[0]) and before not in "\n>]" and after not in "\r\n<[":
            return None
        if _TYPE_ARGUMENT.match(match.string, match.start()):
            return None
        kind = _kind(match[0]) or next(iter(unplaced), None)
        if kind not in unplaced or kind is None or _spelling(match) in row.ignore:
            return None
        number = _NUMBER.search(match[0])
        return Slot(kind, _spelling(match), int(number[0]) if number else None, spelt=True)

    for turn in prompts if unplaced else ():
        turn.parts = [piece for part in turn.parts for piece in split_text(part, _PLACEHOLDER, slot)]


def check_leftovers(turns: Sequence[Turn], row: TrackedRow, *, as_text: bool) -> None:
    """Deal with the placeholders that are still text. `as_text` says that the dataset wants them so."""
    questions = [turn for turn in turns if turn.role == "user"]
    kinds = {part.kind for turn in turns for part in turn.parts if not isinstance(part, str)}
    prose = [] if as_text else [Turn("user", [_CODE.sub("", text)]) for turn in questions for text in turn.texts()]
    if not kinds and "![]" not in row.ignore and any(_matches(prose, _LINKED_IMAGE)):
        cause = "a question links to an image in Markdown or HTML, but the row lists none. List it under `images`."
        row.refuse(cause, "row", "![]")
    for match in chain(_matches(prose), _matches(prose, MADE_UP_PLACEHOLDER)):
        kind, spelling = _kind(match[0]) or "image", _spelling(match)
        is_absent = not kinds if TAG.fullmatch(match[0]) or match.re is MADE_UP_PLACEHOLDER else kind not in kinds
        if is_absent and spelling not in row.ignore and _stands_for_an_item(match):
            cause = (
                f"a question has the placeholder {spelling}, but the row lists no {kind}. If it is in a column of "
                f"another name, set `columns: {{{kind}: that_name}}`."
            )
            row.refuse(cause, "row", spelling)
    for match in chain(_matches(questions), _matches(questions, MADE_UP_PLACEHOLDER)) if kinds else ():
        if (spelling := _spelling(match)) not in row.ignore:
            row.notices.append(
                Notice(
                    f"a question has {spelling}, which looks like a media placeholder but stays text. To put an item "
                    "there, list one and write <image>, <video> or <audio> in its place. If it is meant as text, set "
                    f"`ignore: {yaml_list([spelling])}`."
                )
            )


def _stands_for_an_item(match: re.Match[str]) -> bool:
    """Tell a placeholder from markup, from a name in code, and from a tag that the question talks about."""
    text, groups = match.string, match.groupdict()
    if match.re is MADE_UP_PLACEHOLDER or _AMBIGUOUS.fullmatch(match[0]):
        is_on_its_own = not text[: match.start()].strip() or not text[match.end() :].strip()
        return is_on_its_own and not _TYPE_ARGUMENT.match(text, match.start()) and "</" not in text
    if groups["path"] or (groups["unknown"] and "|" not in match[0]) or f"</{match[0][1:]}" in text:
        return False
    return not _TALK_ABOUT_A_TAG.match(text, match.end())


def _matches(turns: Sequence[Turn], pattern: re.Pattern[str] = _PLACEHOLDER) -> Iterator[re.Match[str]]:
    return (match for turn in turns for text in turn.texts() for match in pattern.finditer(text))


def _kind(spelling: str) -> MediaKind | None:
    return next((kind for kind, words in _KINDS.items() if words.search(spelling)), None)


def _spelling(match: re.Match[str]) -> str:
    """Name a placeholder by its first token, with N for a number, so that all rows that use it count together."""
    first = re.split(r"(?<=[>\]])", match[0].removeprefix("("), maxsplit=1)[0]
    return _NUMBER.sub("N", first)
