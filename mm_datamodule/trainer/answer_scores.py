"""The task metrics that have a name. Each compares one prediction with one accepted answer."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torchmetrics.functional.text import char_error_rate, rouge_score, word_error_rate
from torchvision.ops import box_iou

_NUMBER = r"(\d+(?:\.\d+)?)"
_BETWEEN = r"\s*(?:[)\]]\s*,\s*[(\[]|,|><loc_?)\s*"
_BOX = re.compile(rf"(?<![\d.]){_BETWEEN.join([_NUMBER] * 4)}")
_SPACELESS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
_WORD = re.compile(rf"[{_SPACELESS}]|[^\s{_SPACELESS}!-/:-@\[-`{{-~\u2000-\u206f\u3000-\u303f\uff00-\uff0f]+")


class Score(NamedTuple):
    value: float
    weight: float = 1.0  # in the mean over rows


def exact_match(prediction: str, answer: str) -> Score:
    one, other = (_plain(text).removesuffix(".") for text in (prediction, answer))
    return Score(float(one == other))


def anls(prediction: str, answer: str) -> Score:
    """The normalised Levenshtein similarity, which counts as 0 unless it is above a half, as in DocVQA."""
    shorter, longer = sorted(map(_plain, (prediction, answer)), key=len)
    distance = float(char_error_rate(shorter, longer))
    return Score(1 - distance if distance < 0.5 else 0.0)


def wer(prediction: str, answer: str) -> Score:
    return Score(float(word_error_rate(prediction, answer)), len(answer.split()))


def cer(prediction: str, answer: str) -> Score:
    return Score(float(char_error_rate(prediction, answer)), len(answer))


def rouge_l(prediction: str, answer: str) -> Score:
    """By default torchmetrics would drop every letter outside ASCII."""
    found = rouge_score(prediction, answer, normalizer=str.casefold, tokenizer=_WORD.findall, rouge_keys="rougeL")
    return Score(float(found["rougeL_fmeasure"]))


def iou(prediction: str, answer: str) -> Score:
    """Boxes are matched one to one, the best first. A box that is missing, or one too many, counts as 0."""
    predicted, wanted = _boxes(prediction), _boxes(answer)
    overlaps, total = box_iou(predicted, wanted).nan_to_num(), 0.0
    for _ in range(min(overlaps.shape)):
        row, column = divmod(int(overlaps.argmax()), len(wanted))
        total += float(overlaps[row, column])
        overlaps[row] = overlaps[:, column] = 0
    return Score(total / max(overlaps.shape)) if len(wanted) else Score(0.0, weight=0.0)


SCORES: dict[str, Callable[[str, str], Score]] = {
    one.__name__: one for one in (exact_match, anls, wer, cer, rouge_l, iou)
}


def best_score(name: str, prediction: str, accepted: Sequence[str]) -> Score:
    best = min if name in ("wer", "cer") else max
    return best(SCORES[name](prediction, answer) for answer in accepted)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _boxes(text: str) -> torch.Tensor:
    boxes = [list(map(float, numbers)) for numbers in _BOX.findall(text)]
    return torch.tensor(boxes, dtype=torch.float64, device="cpu").reshape(-1, 4)
