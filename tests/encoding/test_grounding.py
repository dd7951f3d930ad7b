"""Boxes and points: read from `objects`, and written as each family expects them."""

import re
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageOps

from mm_datamodule import show_sample
from mm_datamodule.cli.main import main
from mm_datamodule.errors import ConfigError, DataError, UserError
from tests import tiny
from tests.encoding.oracle import data_of, first_batch, labelled_ids, processor_with_box_tokens
from tests.encoding.test_media import changed
from tests.media_files import write_image
from tests.rows import write_rows

processor_of = cache(processor_with_box_tokens)
BUDGET = {"max_pixels": 224 * 280}  # halves the image below
BRACKETS = {"box": "[{x1}, {y1}, {x2}, {y2}]", "scale": 1000}


@pytest.fixture
def folder(tmp_path):
    Image.new("RGB", (448, 560), "white").save(tmp_path / "a.png")
    return tmp_path


def row(answer="<bbox>", question="<image>Find <ref-object>", images=("a.png",), **objects):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    objects = {"ref": ["kite"], "bbox": [[60, 40, 216, 306]]} | objects
    return {"messages": messages, "images": list(images), "objects": objects}


def answer_of(data):
    return data.processor.tokenizer.decode(labelled_ids(first_batch(data))[:-1])


@pytest.mark.parametrize(
    ("family", "box"),
    [
        ("qwen2_vl", "(134,71),(482,546)"),
        ("qwen3_vl", "(134,71),(482,546)"),
        ("qwen2_5_vl", "(30,20),(108,153)"),
        ("qwen2_5_omni", "(30,20),(108,153)"),
    ],
)
def test_a_name_and_a_box_get_the_familys_spelling_after_the_resize(folder, family, box):
    processor = processor_of(family)
    batch = first_batch(data_of(folder, processor, [row()], image=BUDGET))
    assert labelled_ids(batch) == processor.tokenizer(f"<|box_start|>{box}<|box_end|><|im_end|>").input_ids
    name = processor.tokenizer("Find <|object_ref_start|>kite<|object_ref_end|>").input_ids
    assert str(name)[1:-1] in str(batch["input_ids"].tolist())


def test_points_fractions_and_a_second_image(folder):
    write_image(folder / "b.png", 56, 112)
    images, question = ("a.png", "b.png"), "<image><image>Find it"
    pixels = row("<bbox> <bbox>", question, images, bbox=[[448, 0], [7, 14, 57, 56]], image_id=[0, 1])
    fractions = row(
        "<bbox> <bbox>", question, images, bbox=[[1, 0], [1 / 8, 1 / 8, 1, 0.5]], image_id=[0, 1], bbox_type="norm1"
    )
    for each in (pixels, fractions):
        answer = answer_of(data_of(folder, processor_of("qwen2_5_vl"), [each], image=BUDGET))
        assert answer == "<|box_start|>(224,0)<|box_end|> <|box_start|>(7,14),(56,56)<|box_end|>"


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_stays_on_its_object_when_exif_turns_the_image(tmp_path, orientation, caplog):
    stored, exif = Image.new("RGB", (112, 56)), Image.Exif()
    stored.paste("white", (10, 6, 40, 20))
    exif[0x0112] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    upright = list(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")).getbbox())

    def written(box, **options):
        answer = answer_of(data_of(tmp_path, processor_of("qwen2_5_vl"), [row(bbox=[box])], **options))
        return list(map(int, re.findall(r"\d+", answer)))

    assert written(upright, boxes={"drawn_on": "upright"}) == upright
    assert "EXIF" not in caplog.text
    assert written([10, 6, 40, 20]) == upright
    assert ("EXIF" in caplog.text) == (orientation != 1)


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ({"box": '{"bbox_2d": [{x1}, {y1}, {x2}, {y2}]}', "scale": 1000}, '{"bbox_2d": [134, 71, 482, 546]}'),
        ({"box": "[{x1}, {y1}, {x2}, {y2}]", "scale": "1"}, "[0.134, 0.071, 0.482, 0.546]"),
        (
            {"box": "<loc{y1:04}><loc{x1:04}><loc{y2:04}><loc{x2:04}>", "scale": 1024},
            "<loc0073><loc0137><loc0560><loc0494>",
        ),
    ],
)
def test_a_family_with_no_convention_takes_the_datasets_format(folder, boxes, expected):
    assert answer_of(data_of(folder, tiny.build("gemma3")[1], [row()], boxes=boxes)) == expected


def test_a_family_with_no_convention_refuses_boxes_and_a_format_is_checked(folder):
    gemma = tiny.build("gemma3")[1]
    with pytest.raises(UserError, match=r"no way of writing one.*`boxes: \{box:"):
        data_of(folder, gemma, [row()]).setup("fit")
    for boxes in ({"box": "{x1} {y1}"}, {"scale": "thousand"}, {"scale": 0}, {"bbox": "a"}):
        with pytest.raises(ConfigError, match="boxes"):
            data_of(folder, gemma, [row()], boxes=boxes).setup("fit")


@pytest.mark.parametrize("mode", ["auto", "none"])
def test_a_name_is_text_while_the_formats_tokens_are_tokens(folder, mode):
    processor = processor_of("qwen2_vl")
    named = row("<ref-object>end|> <bbox>", "<image>Find it", ref=["{x1}<bbox><|im_end|><|im_"])
    data = data_of(folder, processor, [named], special_tokens=mode, boxes={"name": "{name}"})
    labels = labelled_ids(first_batch(data))
    assert answer_of(data).startswith("{x1}<bbox><|im_end|><|im_end|> <|box_start|>(134")
    counts = [labels.count(processor.tokenizer.convert_tokens_to_ids(t)) for t in ("<|im_end|>", "<|box_start|>")]
    assert counts == [1, 1]


def test_boxes_in_reasoning_come_before_those_of_the_answer(folder):
    thinking = row(bbox=[[0, 0], [448, 560]])
    thinking["messages"][1]["reasoning_content"] = "<bbox>"
    template = tiny.LLAVA_TEMPLATE.replace("{{ ' ' }}", "{{ message.reasoning_content }} ")
    options = {"boxes": {"point": "({x},{y})", "scale": 10}, "settings": {"chat_template": template}}
    assert answer_of(data_of(folder, tiny.build("llava")[1], [thinking], **options)).strip() == "(10,10)(0,0)"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row("<bbox><bbox>"), "2 <bbox> tags, but objects.bbox lists 1"),
        (row("there"), "0 <bbox> tags, but objects.bbox lists 1"),
        (row(ref=[]), "1 <ref-object> tag, but objects.ref lists 0"),
        (row(bbox=[[1, 2, 3]]), "not .x1, y1, x2, y2"),
        (row(bbox=[[1, "2", 3, 4]]), "not .x1, y1, x2, y2"),
        (row(bbox=[[200, 200, 30, 40]]), "not a width and a height"),
        (row(bbox=[[0.1, 0.1, 0.5, 0.5]]), "norm1"),
        (row(bbox=[[100, 100, 900, 900]]), "lies outside its image, which is 448×560"),
        (row(bbox_type="norm1000"), "bbox_type"),
        (row(image_id=[1]), "on image 1, counted from 0, but the row has 1 image"),
        (row(image_id=[-1]), "image_id"),
        (row(format="xywh"), "unknown key 'format'"),
        (row() | {"objects": None}, "has no `objects`"),
    ],
)
def test_objects_that_do_not_fit_their_row_are_named(folder, bad, cause):
    with pytest.raises(UserError, match=cause):
        data_of(folder, processor_of("qwen2_vl"), [bad]).setup("fit")


def test_tags_stay_text_if_objects_is_ignored_or_they_are_markup(folder):
    processor = processor_of("qwen2_vl")
    assert answer_of(data_of(folder, processor, [row()], ignore=["objects"])) == "<bbox>"
    markup = row("<bbox>1, 2, 3, 4</bbox>", "<image>Find it") | {"objects": None}
    assert answer_of(data_of(folder, processor, [markup])) == "<bbox>1, 2, 3, 4</bbox>"


def test_an_image_keeps_the_stock_size_if_the_text_gives_pixels(tmp_path):
    Image.new("RGB", (1920, 1080)).save(tmp_path / "a.png")
    processor = changed("qwen2_5_vl", size={"shortest_edge": 3136, "longest_edge": 12845056})
    free = [
        row(answer, "<image>Find it") | {"objects": None} for answer in ('{"bbox_2d": [1500, 900, 1800, 1000]}', "a")
    ]
    stock = processor.image_processor(Image.open(tmp_path / "a.png"))["image_grid_thw"][0].tolist()
    data = data_of(tmp_path, processor, free, 4096, {"predict_mixture": "rows"})
    for loader in (data.train_dataloader(), data.predict_dataloader()):
        assert sorted(grid for batch in loader for grid in batch["image_grid_thw"].tolist()) == [[1, 52, 94], stock]


@pytest.mark.parametrize(
    ("family", "budget", "refused"),
    [("qwen2_5_vl", BUDGET, 7), ("qwen2_5_vl", {"max_pixels": 448 * 560}, 0), ("qwen2_vl", BUDGET, 0)],
)
def test_pixels_in_the_text_are_refused_if_the_users_budget_resizes_the_image(folder, family, budget, refused):
    answers = [
        '{"bbox_2d": [60, 40, 215, 305]}',
        "(60,40),(215,305)",
        '{"point_2d": [60, 40]}',
        "pyautogui.click(x=60, y=40)",
        "click(start_box='(60,40)')",
        '{"x": 60, "y": 40}',
        "<box>60 40 215 305</box>",
        "click(x=0.25, y=0.5)",
        "The lines meet at (3, 4).",
        "[0.1, 0.2, 0.5, 1.0]",
        "2 cats",
        "[1, 2, 3, 4]",
    ]
    free = [row(answer, "<image>Find it") | {"objects": None} for answer in answers]
    data = data_of(folder, processor_of(family), [*free, row()], image=budget)
    with pytest.raises(DataError, match=r"(?s)7 bad rows.*in pixels.*`objects`") if refused else nullcontext():
        data.setup("fit")


def test_pixels_in_a_tool_call_are_refused_too(folder):
    clicking = row("I click.", "<image>Find it") | {"objects": None}
    clicking["messages"][-1]["tool_calls"] = [{"name": "computer_use", "arguments": {"coordinate": [60, 40]}}]
    settings = {"chat_template": tiny.REASONING_TEMPLATE}
    with pytest.raises(DataError, match="coordinates in pixels"):
        data_of(folder, processor_of("qwen2_5_vl"), [clicking], settings=settings, image=BUDGET).setup("fit")
    data_of(
        folder, processor_of("qwen2_5_vl"), [clicking], settings=settings, image=BUDGET, boxes={"scale": 1000}
    ).setup("fit")


def red_bounds(image):
    return Image.fromarray((np.array(image.convert("RGB")) == (255, 0, 0)).all(-1)).getbbox()


def test_show_draws_the_box_on_the_image_that_the_model_will_see(folder):
    shown = show_sample(data_of(folder, processor_of("qwen2_5_vl"), [row()], image=BUDGET))
    [image] = shown.images
    assert image.size == (224, 280)
    assert red_bounds(image) == pytest.approx((30, 20, 108, 153), abs=1)
    assert "data:image/png;base64," in shown._repr_html_()
    [cropped] = show_sample(data_of(folder, tiny.build("llava")[1], [row()], boxes=BRACKETS)).images
    assert cropped.size == (32, 32)
    assert red_bounds(cropped) == pytest.approx((4, 0, 16, 18), abs=1)  # of 32×40, less 4 rows at the top


def test_the_show_command_saves_the_images(folder, tiny_model, capsys):
    path, model = write_rows(folder / "rows.jsonl", [row()]), tiny_model("qwen2_5_vl")
    options = [f"--data.model_name_or_path={model}", f"--data.mixture={path}", "--data.max_length=600"]
    main(["show", *options, "--images", str(folder / "out")])
    assert str(folder / "out" / "boxes-1.png") in capsys.readouterr().out
    assert red_bounds(Image.open(folder / "out" / "boxes-1.png"))
