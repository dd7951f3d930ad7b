"""Conversations for each family, and what the stock processor and the model make of each one alone."""

import copy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mm_datamodule import MultimodalDataModule
from mm_datamodule.encoding.encoder import EncodeOptions, Encoder
from mm_datamodule.encoding.families import family_for
from mm_datamodule.types.budgets import VideoBudget
from mm_datamodule.types.conversation import Conversation, MediaItem, Message
from tests import tiny
from tests.rows import write_rows
from tests.tiny.templates import GLM_TEMPLATE

RATE = 16000
FRAMES = 4
OPTIONS = EncodeOptions(video=VideoBudget(fps=100, max_frames=FRAMES))  # takes every frame of the clips here

END_OF_TURN = dict.fromkeys(tiny.FAMILIES, "<|im_end|>") | {
    "llama": "<|eot_id|>",
    "mistral": "</s>",
    "llava": "</s>",
    "gemma3": "<end_of_turn>",
    "gemma4": "<turn|>",
    "mistral3": "</s>",
    "glm4v": "<|user|>",
    "idefics3": "<end_of_utterance>",
    "smolvlm": "<end_of_utterance>",
}


@cache
def encoder_of(family):
    model, processor = tiny.build(family)
    return Encoder(family_for(processor, model.config), "assistant")


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 3), np.uint8))


def image(width, height):
    return MediaItem("image", picture(width, height))


def video(width, height, fps=2.0, frames=FRAMES):
    return MediaItem("video", tuple(picture(width, height, seed) for seed in range(frames)), fps=fps)


def sound(seconds):
    samples = np.random.default_rng(0).standard_normal(round(seconds * RATE)).astype(np.float32) / 10
    return MediaItem("audio", {"array": samples, "sampling_rate": RATE})


def chat(*turns, system=None):
    """Turns alternate from the user's. Each is a text or a list of parts."""
    messages = [Message("system", (system,))] if system else []
    for number, turn in enumerate(turns):
        messages.append(Message(("user", "assistant")[number % 2], (turn,) if isinstance(turn, str) else tuple(turn)))
    return Conversation(tuple(messages))


def unlike_conversations(family):
    """No two have their media in the same place or of the same size, and text alone comes first and last."""
    kinds = tiny.KINDS[family]
    rows = [chat("What is this, in one short word?", "It is a text with many words in it.", "and this?", "a row")]
    if "image" in kinds:
        rows += [
            chat([image(70, 45), "Describe the picture"], "a red cat."),
            chat(
                ["look at this one ", image(33, 90)], "yes", ["and", image(64, 64), "here?"], "two dogs", system="see"
            ),
        ]
    if "video" in kinds:
        rows += [chat(["What is in ", video(96, 64), "?"], "a clip"), chat([video(64, 128, fps=0.4)], "a blue dog")]
    if "audio" in kinds:
        rows += [chat([sound(0.7), "What is it?"], "a sound"), chat(["two: ", sound(0.33), sound(1.01)], "two sounds")]
    if len(kinds) > 1 and family != "glm4v":  # whose stock model fails on a sample that has both kinds
        fps = 1.0 if family == "qwen3_omni_moe" else 3.0  # it has a test of its own for times that are not whole
        items = {"image": image(40, 60), "video": video(64, 64, fps=fps), "audio": sound(0.2)}
        rows.append(chat([*(items[kind] for kind in reversed(kinds)), "tell me"], "there are some"))
    return [*rows, chat("hello", "hello you"), chat("one two three", "three two one and three two one")]


def with_ends(processor, messages, prompt):
    """The messages with the ends that LLaVA-1.5's and GLM's templates lack, typed in as a user would."""
    messages, template = copy.deepcopy(messages), processor.chat_template
    answers = [message for message in messages if message["role"] == "assistant"]
    last = answers[-1:] if template == GLM_TEMPLATE and not prompt else []  # GLM's next turn ends the others
    for message in answers if template == tiny.LLAVA_TEMPLATE else last:
        message["content"][-1]["text"] += "</s>" if template == tiny.LLAVA_TEMPLATE else "<|user|>"
    return messages


def stock_fields(processor, conversation, *, prompt=False, **options):
    """The processor's own output, with a batch axis of 1."""
    multimodal = hasattr(processor, "tokenizer")
    messages = [
        {
            "role": message.role,
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in message.parts]
            if multimodal
            else "".join(message.parts),
            **message.extras,
        }
        for message in conversation.messages
    ]
    template_options = {"tools": list(conversation.tools) or None, "add_generation_prompt": prompt}
    if not multimodal:
        return dict(processor.apply_chat_template(messages, return_tensors="pt", **template_options))
    messages = with_ends(processor, messages, prompt)
    text = processor.apply_chat_template(messages, tokenize=False, **template_options)
    media = {kind: [item for item in conversation.media if item.kind == kind] for kind in ("image", "video", "audio")}
    if media["image"]:
        options["images"] = [[item.source for item in media["image"]]]
    if media["video"]:
        options["videos"] = [[np.stack(item.source) for item in media["video"]]]
        options["video_metadata"] = [_metadata(item) for item in media["video"]]
        options["do_sample_frames"] = False
        if "Omni" in type(processor).__name__:  # it takes the rate from here alone
            options["fps"] = media["video"][0].fps
    if media["audio"]:
        options |= {"audio": [item.source["array"] for item in media["audio"]], "sampling_rate": RATE}
        if "Qwen3Omni" in type(processor).__name__:  # we lengthen a sound to one second
            options["audio"] = [np.pad(one, (0, max(0, RATE - len(one)))) for one in options["audio"]]
    if "Flamingo" in type(processor).__name__:  # it insists on one sound for each text, which its model does not need
        processor = copy.copy(processor)
        processor.validate_inputs = lambda **_: None
    has_bos = processor.tokenizer.bos_token is not None and text.startswith(processor.tokenizer.bos_token)
    fields = dict(processor(text=[text], add_special_tokens=not has_bos, return_tensors="pt", **options))
    if "SmolVLM" in type(processor).__name__ and len(conversation.media) > 1 and media["video"]:
        # It writes a video's tiles over the images', so take them item by item.
        each = [stock_fields(processor, chat([item], "a")) for item in conversation.media]
        fields |= {name: torch.cat([own[name] for own in each], 1) for name in fields if name.startswith("pixel")}
    return fields


def _metadata(item):
    count = len(item.source)
    return {"total_num_frames": count, "fps": item.fps, "duration": count / item.fps, "frames_indices": [*range(count)]}


def labelled_texts(tokenizer, sample):
    """Each unbroken run of labels, decoded."""
    runs = [[]]
    for label in sample.tokens["labels"].tolist():
        if label == -100:
            runs.append([])
        else:
            runs[-1].append(label)
    return [tokenizer.decode(run) for run in runs if run]


def summed_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")


def gradients(model, loss):
    """All in one vector, with zeros for the parameters that the loss does not reach."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.zero_grad()
    loss.backward()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])


def processor_with_box_tokens(family):
    """Qwen's published tokenizers have these special tokens, and `<|seg|>` is one that a user added."""
    processor = copy.deepcopy(tiny.build(family)[1])
    names = ("object_ref_start", "object_ref_end", "box_start", "box_end", "vision_pad", "seg")
    processor.tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    return processor


def data_of(folder, processor, rows, max_length=600, settings=None, **options):
    """A DataModule over one file of these rows, which has these dataset options."""
    registry = {"datasets": {"rows": {"path": write_rows(folder / "rows.jsonl", rows), **options}}}
    settings = {"num_workers": 0, "shuffle": False, "on_bad_sample": "raise", **(settings or {})}
    return MultimodalDataModule(
        processor=processor, mixture="rows", registry=registry, max_length=max_length, **settings
    )


def first_batch(data):
    return next(iter(data.train_dataloader()))


def labelled_ids(batch):
    return batch["labels"][batch["labels"] != -100].tolist()


def published_template(name):
    path = Path(__file__).parents[3] / "shared" / "data" / "chat-templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip("The published chat templates are not beside the checkout")
    return path.read_text()
