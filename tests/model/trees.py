"""Conversations that begin alike, what the stock model makes of each alone, and a plain variable-length kernel."""

import threading
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

import torch

from mm_datamodule import PackingCollator
from mm_datamodule.model import kernel_checks, kernels, towers
from tests import tiny
from tests.encoding.oracle import OPTIONS, chat, encoder_of, gradients, image, sound, stock_fields, summed_loss, video


def conversations(family):
    """Under one system prompt: questions on each kind of item, branches that add an item, and text. Then a stranger."""
    system, kinds = "you see what there is, and answer in one short word or two", tiny.KINDS[family]
    items = {
        "image": [image(70, 45), image(33, 60), image(40, 40), image(50, 30)],
        "video": [video(96, 64), video(64, 64), video(64, 96), video(32, 64)],
        "audio": [sound(0.7), sound(0.3), sound(0.2), sound(0.4)],
    }
    turns = [
        ("What is this text?", "a text"),
        ("What is this row?", "a row"),
        ("What is this row?", "a row", "?", "no"),
    ]
    for first, second, third, fourth in (items[kind] for kind in kinds):
        turns += [
            ([first, "What is it?"], "a cat"),
            ([first, "What is there, and how many are there in this one here?"], "two"),
            ([second, first, third, "one"], "a dog"),
            ([second, first, fourth, "two"], "a red dog"),
        ]
    return [*(chat(*own, system=system) for own in turns), chat("hello", "hello you", system="tell me")]


def sharing(samples):
    """Each sample shares all that it may with the one before it."""
    result = samples[:1]
    for before, sample in pairwise(samples):
        ids, earlier = sample.tokens["input_ids"].tolist(), before.tokens["input_ids"].tolist()
        shared = next((n for n, (a, b) in enumerate(zip(ids, earlier, strict=False)) if a != b), len(earlier))
        shared = min(shared, int((sample.tokens["labels"] != -100).nonzero()[0]) - 1)
        for item, other in zip(sample.media, before.media, strict=False):
            pairs = ((values, other.tensors.get(name)) for name, values in item.tensors.items())
            if not all(b is not None and torch.equal(a, b) for a, b in pairs):
                shared = min(shared, item.start)
        for item in reversed([*sample.media, *before.media] * 2):
            shared = item.start if item.start < shared < item.end else shared
        result.append(replace(sample, shared=shared))
    return result


@cache
def samples_of(family):
    return sharing([encoder_of(family).encode(row, OPTIONS) for row in conversations(family)])


@cache
def fields_of(family):
    return [stock_fields(encoder_of(family).processor, row) for row in conversations(family)]


def run_alone(model, family):
    """Each sample's logits, and the mean loss over all their labels with its gradients."""
    samples, device = samples_of(family), next(model.parameters()).device
    logits = [model(**moved(fields, device)).logits[0].float() for fields in fields_of(family)]
    losses = [summed_loss(own, s.tokens["labels"].to(device)) for own, s in zip(logits, samples, strict=True)]
    loss = sum(losses) / sum(sample.label_tokens for sample in samples)
    return [own.detach() for own in logits], loss.detach(), gradients(model, loss)


@cache
def alone(family):
    return run_alone(tiny.build(family)[0], family)


def moved(batch, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def batch_of(family, *, tree=True, **options):
    """The batch, and the slots of each sample's own tokens with how many it shares."""
    rules = encoder_of(family).rules
    samples = [sample if tree else replace(sample, shared=0) for sample in samples_of(family)]
    collator = PackingCollator(rules, **options)
    starts = collator.segments(samples)[0]
    places = [(slice(at, at + len(s) - s.shared), s.shared) for at, s in zip(starts, samples, strict=True)]
    return rules.finish(collator(samples)), places


def relative_error(actual, wanted):
    return float((actual.detach().float().cpu() - wanted.cpu()).norm() / wanted.cpu().norm())


def errors(model, batch, places, expected):
    """How far the logits of the worst sample, the loss and the gradients are from `expected`, as shares of it."""
    output = model(**batch)
    logits = [
        relative_error(output.logits[0, at], own[shared:])
        for (at, shared), own in zip(places, expected[0], strict=True)
    ]
    return {
        "logits": float(torch.tensor(logits).max()),  # which, unlike max(), keeps a NaN
        "loss": relative_error(output.loss, expected[1]),
        "gradients": relative_error(gradients(model, output.loss), expected[2]),
    }


def assert_equals_alone(model, family, expected=None, **options):
    found = errors(model, *batch_of(family, **options), expected or alone(family))
    assert all(error < 1e-4 for error in found.values()), found


def as_one_row(states):
    return [part.transpose(0, 1)[None] for part in states]


def each_alone(query, key, value, segments, blocks, window):
    path, outputs = [], []
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    block = torch.full((len(query),), -1)
    for start, end in zip(blocks[::2], blocks[1::2], strict=True):
        block[start:end] = start
    for (shared, own), end in zip(segments, accumulate(own for _, own in segments), strict=True):
        path = [*path[:shared], *range(end - own, end)]
        behind = torch.arange(len(path))[:, None] - torch.arange(len(path))
        seen = ((behind >= 0) | ((block[path] == block[path, None]) & (block[path] >= 0))) & (behind < (window or 1e9))
        scores = torch.einsum("qhd,khd->hqk", query[path[shared:]], key[path]).mul(0.2)
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen[shared:], -torch.inf).softmax(-1), value[path])
        )
    return torch.cat(outputs)


def plain_varlen(query, key, value, bounds, key_bounds, longest, longest_key, is_causal, scale, left, right):
    """Yields each span's states, and its scores with its last query at its last key, as CUDA's kernels have them."""
    assert bounds.dtype == key_bounds.dtype == torch.int32
    assert (bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert 0 < bounds.diff().min() <= bounds.diff().max() <= longest
    assert 0 < key_bounds.diff().min() <= key_bounds.diff().max() <= longest_key
    assert is_causal == ((left, right) == (-1, 0))
    assert query.dtype == key.dtype == value.dtype and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    groups, scale = query.shape[1] // key.shape[1], scale or query.shape[2] ** -0.5
    keys, values = (one.float().repeat_interleave(groups, 1).split(key_bounds.diff().tolist()) for one in (key, value))
    for q, k, v in zip(query.float().split(bounds.diff().tolist()), keys, values, strict=True):
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        seen = ((behind <= left) | (left == -1)) & ((-behind <= right) | (right == -1))
        yield q, k, v, torch.einsum("qhd,khd->hqk", q, k).mul(scale).masked_fill(~seen, -torch.inf), scale


class PlainOperators:
    """Stands for CUDA's operators. torch's own check each call's arguments and give the results' shapes."""

    def __getattr__(self, name):
        def call(*arguments, **options):
            on_meta = [one.to("meta") if torch.is_tensor(one) else one for one in arguments]
            shapes = getattr(torch.ops.aten, name)(*on_meta, **options)
            if arguments[0].is_meta:
                return shapes
            with torch.autocast("cpu", enabled=False):
                results = getattr(self, name.removeprefix("_"))(*arguments, **options)
            assert [one.shape for one in results] == [one.shape for one in shapes[: len(results)]]
            return [one.to(like.dtype) for one, like in zip(results, shapes, strict=False)]

        return call

    def flash_attention_forward(self, *arguments, scale, window_size_left, window_size_right):
        *arguments, dropout, is_causal, _ = arguments
        assert dropout == 0
        spans = list(plain_varlen(*arguments, is_causal, scale, window_size_left, window_size_right))
        output = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(-1), v) for _, _, v, scores, _ in spans])
        return output, torch.cat([scores.logsumexp(-1) for *_, scores, _ in spans], 1)

    def flash_attention_backward(self, gradient, query, key, value, output, lse, *rest, scale, **window):
        assert lse.is_contiguous() and lse.shape == (query.shape[1], len(query))
        sizes, results = rest[0].diff().tolist(), []
        spans = plain_varlen(query, key, value, *rest[:4], rest[5], scale, *window.values())
        given = gradient.float().split(sizes), output.float().split(sizes), lse.split(sizes, 1)
        for (q, k, v, scores, scale), upstream, out, total in zip(spans, *given, strict=True):
            weights = (scores - total[..., None]).exp()
            of_scores = weights * (torch.einsum("qhd,khd->hqk", upstream, v) - (upstream * out).sum(-1).T[..., None])
            of_keys = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((of_scores * scale, q), (weights, upstream)))
            by_head = (one.unflatten(1, (key.shape[1], -1)).sum(2) for one in of_keys)
            results.append((torch.einsum("hqk,khd->qhd", of_scores, k) * scale, *by_head))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def efficient_attention_forward(self, query, key, value, bias, *rest, scale):
        assert (bias, query.shape[2], rest[4:]) == (None, key.shape[2], (0.0, 2, True))
        spans = plain_varlen(query[0], key[0], value[0], *rest[:4], True, scale, -1, 0)
        return [torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(-1), v) for _, _, v, scores, _ in spans])[None]]


def as_on_cuda(monkeypatch, kernel="flash"):
    """Make CPU and meta tensors take the path that CUDA's do where it offers this kernel, less the kernel's check."""
    monkeypatch.setattr(kernels, "aten", PlainOperators())
    monkeypatch.setattr(kernel_checks, "_works", lambda name, *_: name == kernel)
    monkeypatch.setattr(towers, "_STACKS_WINDOWS", ())
    for device in ("cpu", "meta"):
        monkeypatch.setitem(kernels.KERNELS, device, kernels.KERNELS["cuda"])


def record_varlen_calls(monkeypatch, *, stand_in):
    """Returns a list that gets each call's window. With `stand_in` the CPU takes the path that CUDA does."""
    calls, kernel = [], kernels.KERNELS["cuda"]

    def recorded(call, *arguments):
        if threading.current_thread() is threading.main_thread():  # and not the kernel's check
            calls.append(call.window)
        return kernel.forward(call, *arguments)

    monkeypatch.setitem(kernels.KERNELS, "cuda", kernel._replace(forward=recorded))
    if stand_in:
        as_on_cuda(monkeypatch)
    return calls
