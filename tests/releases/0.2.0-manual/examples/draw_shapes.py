"""Draw the small datasets that the demo, the recipes and the examples train on. configs/datasets.yaml names them.

python examples/draw_shapes.py runs/shapes
"""

import json
import random
import sys
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple"]
CORNERS = {"circle": 0, "triangle": 3, "square": 4}
NOTES = {"do": 262, "re": 294, "mi": 330, "fa": 349, "sol": 392}  # in hertz
SAMPLING_RATE = 16000


def draw_picture(path, rng):
    colour, shape = rng.choice(COLOURS), rng.choice(list(CORNERS))
    width, height = rng.randint(96, 480), rng.randint(96, 360)
    picture = Image.new("RGB", (width, height), "white")
    pen, centre, radius = ImageDraw.Draw(picture), (width / 2, height / 2), min(width, height) * rng.uniform(0.3, 0.45)
    if shape == "circle":
        pen.circle(centre, radius, fill=colour)
    else:
        pen.regular_polygon((centre, radius), CORNERS[shape], fill=colour)
    picture.save(path)
    return colour, shape


def picture_row(folder, number, rng):
    """A row in LLaVA's form, with one to three pictures."""
    names = [f"images/{number}-{place}.png" for place in range(rng.choice([1, 1, 2, 3]))]
    seen = ["a {} {}".format(*draw_picture(folder / name, rng)) for name in names]
    question = {"from": "human", "value": "<image>" * len(names) + "What do you see?"}
    return {"image": names, "conversations": [question, {"from": "gpt", "value": f"I see {' and '.join(seen)}."}]}


def chat_row(rng):
    """A row in the `messages` form, with one to three turns."""
    messages = []
    for shape in rng.sample(list(CORNERS), rng.randint(1, 3)):
        messages.append({"role": "user", "content": f"How many corners has a {rng.choice(COLOURS)} {shape}?"})
        messages.append({"role": "assistant", "content": f"Every {shape} has {CORNERS[shape]} corners."})
    return {"messages": messages}


def question_rows(image, colour, shape):
    """Five rows that ask about the same picture."""
    answers = {
        "What do you see?": f"I see a {colour} {shape}.",
        "Which shape is it?": f"It is a {shape}.",
        "Which colour is it?": f"It is {colour}.",
        "How many corners has it?": f"It has {CORNERS[shape]} corners.",
        "Is it round?": "Yes, it is round." if shape == "circle" else f"No, it is a {shape}.",
    }
    return [{"image": image, "question": question, "answer": answer} for question, answer in answers.items()]


def box_row(folder, image, colour, shape):
    """A row in ms-swift's form, with the shape's box in pixels of the file."""
    with Image.open(folder / image) as picture:
        box = ImageChops.invert(picture).getbbox()
    messages = [{"role": "user", "content": "<image>Find <ref-object>."}, {"role": "assistant", "content": "<bbox>"}]
    return {"messages": messages, "images": [image], "objects": {"ref": [f"the {colour} {shape}"], "bbox": [box]}}


def pair_row(image, colour, shape, rng):
    """A preference pair in TRL's form, whose rejected answer has the wrong colour."""
    wrong = rng.choice([other for other in COLOURS if other != colour])
    answers = {"chosen": f"I see a {colour} {shape}.", "rejected": f"I see a {wrong} {shape}."}
    return {"prompt": "<image>What do you see?", "images": [image], **answers}


def reasoning_row(rng):
    """A conversation of three turns, in which each answer has reasoning that builds on the answer before it."""
    messages, total = [], 0
    for shape in rng.choices(list(CORNERS), k=3):
        before, total = total, total + CORNERS[shape]
        reasoning = f"There were {before} corners, and a {shape} has {CORNERS[shape]}. That makes {total}."
        messages.append({"role": "user", "content": f"I draw a {rng.choice(COLOURS)} {shape}. How many corners now?"})
        messages.append({"role": "assistant", "reasoning_content": reasoning, "content": f"{total} corners."})
    return {"messages": messages}


def speech_row(folder, number, rng):
    """A row of a NeMo manifest. A few notes stand in for speech, and their names for its transcript."""
    notes, name = rng.choices(list(NOTES), k=rng.randint(2, 6)), f"sounds/{number}.wav"
    times = np.arange(SAMPLING_RATE // 4) / SAMPLING_RATE
    sound = np.concatenate([np.sin(2 * np.pi * NOTES[note] * times) * np.hanning(len(times)) for note in notes])
    with wave.open(str(folder / name), "wb") as file:
        file.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
        file.writeframes((sound * 20000).astype("<i2").tobytes())
    return {"audio_filepath": name, "duration": len(sound) / SAMPLING_RATE, "text": " ".join(notes)}


def main(folder):
    rng = random.Random(0)
    for media in ("images", "sounds"):
        (folder / media).mkdir(parents=True, exist_ok=True)
    datasets = {
        "pictures": [picture_row(folder, number, rng) for number in range(200)],
        "chats": [chat_row(rng) for _ in range(80)],
    }
    names = [f"images/single-{number}.png" for number in range(86)]
    singles = [(name, *draw_picture(folder / name, rng)) for name in names]
    trained, held_out = singles[:80], singles[80:]
    datasets |= {
        "captions": [{"image": image, "caption": f"A {colour} {shape}."} for image, colour, shape in trained],
        "questions": [row for single in trained for row in question_rows(*single)],
        "held_out_questions": [row for single in held_out for row in question_rows(*single)],
        "boxes": [box_row(folder, *single) for single in trained],
        "pairs": [pair_row(*single, rng) for single in trained],
        "reasoning": [reasoning_row(rng) for _ in range(80)],
        "speech": [speech_row(folder, number, rng) for number in range(40)],
    }
    for name, rows in datasets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Drew {sum(map(len, datasets.values()))} rows into {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/shapes"))
