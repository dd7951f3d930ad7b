"""Small datasets whose rows can be told apart in a batch, without asking the code under test."""

import json
import random
from itertools import pairwise

from tests.media_files import write_image

WORDS = "the a red blue big small cat dog sits runs on under tree house and then".split()  # noqa: SIM905
FIRST_ID = 100  # a numbered row's first token is its id, and its other tokens lie below this
VOCABULARY = 1100


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def numbered_rows(ids, longest=24):
    """Rows that are already tokenised, with unlike numbers of labels."""
    rows = []
    for row_id in ids:
        rng = random.Random(row_id)
        tokens = [FIRST_ID + row_id] + [rng.randrange(1, FIRST_ID) for _ in range(rng.randint(3, longest - 1))]
        prompt = rng.randint(1, len(tokens) - 1)
        rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return rows


def write_numbered(path, ids, longest=24):
    return write_rows(path, numbered_rows(ids, longest))


def ids_in(batch):
    """The numbered rows that a batch, packed or padded, has labels for."""
    if isinstance(batch, list):
        return [row_id for part in batch for row_id in ids_in(part)]
    tokens, labels = batch["input_ids"].flatten(), batch["labels"].flatten()
    starts = (tokens >= FIRST_ID).nonzero()[:, 0].tolist()
    spans = pairwise([*starts, len(tokens)])
    return [int(tokens[start]) - FIRST_ID for start, end in spans if (labels[start:end] != -100).any()]


def chat(question, answer, images=()):
    messages = [
        {"role": "user", "content": "<image>" * len(images) + question},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages, "images": list(images)}


def chat_rows(folder, count, image_every=0, seed=0):
    """Chats of unlike lengths, each `image_every`-th with one or two images of unlike sizes."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    rows = []
    for number in range(count):
        names = []
        if image_every and number % image_every == 0:
            names = [f"{seed}-{number}-{place}.png" for place in range(rng.randint(1, 2))]
        for name in names:
            write_image(folder / name, rng.randint(30, 120), rng.randint(30, 120), seed=rng.randrange(1000))
        rows.append(chat(words(6), words(10), names))
    return rows


def write_chats(path, count, image_every=0, seed=0):
    return write_rows(path, chat_rows(path.parent, count, image_every, seed))


def sentence(rng, least, most=None):
    return " ".join(rng.choices(WORDS, k=rng.randint(least, most or least)))


def write_questions(path, images=6, questions=4, prompt_words=30, seed=0):
    """Shuffled questions on images that all have one size, and so the same tokens, under one system prompt."""
    rng = random.Random(seed)
    system = [{"role": "system", "content": sentence(random.Random(0), prompt_words)}] if prompt_words else []
    rows = []
    for image in range(images):
        write_image(path.parent / f"{seed}-{image}.png", 60, 50, seed=100 * seed + image)
        rows += [chat(sentence(rng, 1, 6), sentence(rng, 1, 8), [f"{seed}-{image}.png"]) for _ in range(questions)]
    rng.shuffle(rows)
    return write_rows(path, [row | {"messages": system + row["messages"]} for row in rows])


def pair(question, chosen, rejected, images=()):
    """A preference row as TRL has it, with the prompt apart."""
    [prompt, first], [_, second] = (chat(question, answer, images)["messages"] for answer in (chosen, rejected))
    return {"prompt": [prompt], "chosen": [first], "rejected": [second], "images": list(images)}


def rated_rows(folder, count, seed=0):
    """Prompts with one to four rated answers. Of every three, the first two are on the images 0.png and 1.png."""
    rng, rows = random.Random(seed), []
    for number, row in enumerate(pair_rows(folder, count, seed)):
        answers = [sentence(rng, 1, 6) for _ in range(4 - number % 4)]
        rewards = [round(rng.uniform(-1, 1), 2) for _ in answers]
        rows.append(
            {"prompt": sentence(rng, 1, 6), "completions": answers, "rewards": rewards, "images": row["images"]}
        )
    return rows


def pair_rows(folder, count, seed=0):
    """Pairs of unlike lengths. Of every three, the first two are on the images 0.png and 1.png."""
    rng = random.Random(seed)
    for number in range(2):
        write_image(folder / f"{number}.png", 60, 50, seed=number)
    return [
        pair(
            sentence(rng, 1, 6),
            f"red {sentence(rng, 1, 6)}",
            f"blue {sentence(rng, 1, 9)}",
            [f"{n % 3}.png"][: n % 3 < 2],
        )
        for n in range(count)
    ]
