"""One exchange with a tool, in each API's layout and as text, gives the conversation that OpenAI's layout gives."""

import base64
import json

import pytest
from jinja2 import Environment

from mm_datamodule.errors import BadSampleError
from tests.sources.rows import chat, listed, parse, remedy, said, turns
from tests.sources.test_unread import PNG

SYSTEM, ASKED, RESULT, ANSWER = "You know the sea.", "Tides at Oban?", '{"tide": "low"}', "It is low."
ARGUMENTS, PARAMETERS = {"portName": "Oban"}, {"type": "object", "properties": {"portName": {"type": "string"}}}
ABOUT = {"name": "tide_at", "description": "Gives the tide."}
SCHEMA, CALL = ABOUT | {"parameters": PARAMETERS}, {"name": "tide_at", "arguments": ARGUMENTS}
TOOL = {"type": "function", "function": SCHEMA}
TAGGED_CALL, TAGGED_RESULT = (
    f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>",
    f"<tool_response>\n{RESULT}\n</tool_response>",
)


def text(words, kind="text"):
    return {"type": kind, "text": words}


def exchange(call, result, system=SYSTEM, role="tool"):
    start = [said("system", system), said("user", ASKED)]
    return [*start, said("assistant", call), said(role, result), said("assistant", ANSWER)]


OPENAI = [
    *exchange("", "")[:2],
    said("assistant", None, tool_calls=[{"id": "t0", "function": CALL | {"arguments": json.dumps(ARGUMENTS)}}]),
    said("tool", RESULT, tool_call_id="t0"),
]
ANTHROPIC = {
    "system": [text(SYSTEM)],
    "tools": [ABOUT | {"input_schema": PARAMETERS}],
    "messages": [
        said("user", ASKED),
        said("assistant", [{"type": "tool_use", "id": "t0", "name": "tide_at", "input": ARGUMENTS}]),
        said("user", [{"type": "tool_result", "tool_use_id": "t0", "content": [text(RESULT)], "is_error": False}]),
    ],
}
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": SYSTEM}]},
    "tools": [{"functionDeclarations": [SCHEMA]}],
    "contents": [
        {"role": "user", "parts": [{"text": ASKED}]},
        {"role": "model", "parts": [{"functionCall": {"name": "tide_at", "args": ARGUMENTS}, "thoughtSignature": "x"}]},
        {"parts": [{"functionResponse": {"name": "tide_at", "response": {"tide": "low"}}}]},
    ],
}
GEMINIS_ANSWER = {"role": "model", "parts": [{"text": ANSWER}]}
LAYOUTS = {
    "OpenAI's functions": {"messages": [*OPENAI, said("assistant", ANSWER)], "functions": [SCHEMA]},
    "OpenAI's log": {
        "request": {"model": "gpt", "messages": OPENAI, "tools": [TOOL]},
        "response": {"body": {"choices": [{"index": 0, "message": said("assistant", ANSWER)}]}},
    },
    "OpenAI's flat log": {"messages": OPENAI, "tools": [TOOL], "choices": [{"message": said("assistant", ANSWER)}]},
    "OpenAI's Responses": {
        "instructions": SYSTEM,
        "tools": [{"type": "function", **SCHEMA}],
        "input": [
            said("user", [text(ASKED, "input_text")]),
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "t0", "name": "tide_at", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "t0", "output": RESULT},
        ],
        "output": [said("assistant", [text(ANSWER, "output_text")], type="message")],
    },
    "Anthropic": ANTHROPIC | {"messages": [*ANTHROPIC["messages"], said("assistant", [text(ANSWER)])]},
    "Anthropic's log": {"params": ANTHROPIC, "response": said("assistant", [text(ANSWER)], type="message")},
    "Gemini": GEMINI | {"contents": [*GEMINI["contents"], GEMINIS_ANSWER]},
    "Gemini's log": {"request": GEMINI, "response": {"candidates": [{"content": GEMINIS_ANSWER}]}},
    "Bedrock": {
        "system": [{"text": SYSTEM}],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": PARAMETERS}}}]},
        "messages": [
            said("user", [{"text": ASKED}]),
            said("assistant", [{"toolUse": {"toolUseId": "t0", "name": "tide_at", "input": ARGUMENTS}}]),
            said("user", [{"toolResult": {"toolUseId": "t0", "content": [{"json": {"tide": "low"}}]}}]),
            said("assistant", [{"text": ANSWER}]),
        ],
    },
    "a part": {"messages": exchange([{"type": "tool_call", "value": json.dumps(CALL)}], RESULT), "tools": [SCHEMA]},
    "JSON": {"messages": exchange(json.dumps([CALL]), RESULT), "tools": json.dumps([SCHEMA])},
    "tags": {"messages": exchange(TAGGED_CALL, TAGGED_RESULT), "tools": [TOOL]},
    "tools twice": {"messages": exchange(TAGGED_CALL, RESULT, f"{SYSTEM}\n{json.dumps(SCHEMA)}"), "tools": [TOOL]},
    "tags throughout": {
        "messages": exchange(
            f"<tool_call>{CALL}</tool_call>",
            TAGGED_RESULT,
            f"{SYSTEM} The functions are within <tools> </tools> tags.\n<tools>\n{[TOOL]}\n</tools>\n"
            "Put each call within <tool_call></tool_call> tags:\n<tool_call>\n{'name': <name>}\n</tool_call>",
            role="user",
        )
    },
}


def functions_called(message):
    return [call["function"] for call in message.extras.get("tool_calls", ())]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tools_calls_and_results(layout):
    before = json.dumps(LAYOUTS[layout])
    conversation = parse(LAYOUTS[layout])
    expected = [["system", SYSTEM], ["user", ASKED], ["assistant"], ["tool", RESULT], ["assistant", ANSWER]]
    assert (turns(conversation), conversation.tools) == (expected, (TOOL,))
    call, result = conversation.messages[2:4]
    assert functions_called(call) == [CALL]
    assert (
        call.extras["tool_calls"][0].get("id")
        == result.extras.get("tool_call_id")
        == ("t0" if "t0" in before else None)
    )
    assert json.dumps(LAYOUTS[layout]) == before


def test_what_qwens_template_wrote_is_read_back(demo_data):
    environment = Environment()
    environment.filters["tojson"] = json.dumps
    template = environment.from_string((demo_data.parent / "chat-templates" / "qwen2_5.jinja").read_text())
    messages = exchange("Let me look.", RESULT)
    messages[2] |= {"tool_calls": [{"type": "function", "function": CALL}] * 2}
    messages.insert(3, messages[3])
    written = template.render(messages=messages, tools=[TOOL]).split("<|im_start|>")[1:]
    as_text = [said(*turn.removesuffix("<|im_end|>\n").split("\n", 1)) for turn in written]
    assert parse({"messages": as_text}) == parse({"messages": messages, "tools": [TOOL]})


@pytest.mark.parametrize(
    "answer", [{"answers": json.dumps([CALL] * 2)}, {"answers": [CALL] * 2}, {"tool_calls": [CALL] * 2}]
)
def test_calls_may_be_a_column(answer):
    conversation = parse({"query": ASKED, "tools": json.dumps([SCHEMA]), **answer})
    assert turns(conversation) == [["user", ASKED], ["assistant"]]
    assert functions_called(conversation.messages[1]) == [CALL] * 2


@pytest.mark.parametrize(
    "answer",
    [
        [{"type": "reasoning", "value": "R"}, {"type": "tool_call", "value": json.dumps(CALL)}],
        [
            {"type": "thinking", "thinking": "R", "signature": "x"},
            {"type": "tool_use", "name": "tide_at", "input": ARGUMENTS},
        ],
        [{"text": "R", "thought": True}, {"function_call": {"name": "tide_at", "args": ARGUMENTS}}],
        [{"reasoningContent": {"reasoningText": {"text": "R"}}}, {"toolUse": {"name": "tide_at", "input": ARGUMENTS}}],
    ],
)
def test_reasoning_may_come_before_a_call(answer):
    conversation = parse(chat(answer=answer))
    message = conversation.messages[1]
    assert (message.parts, message.extras["reasoning_content"], functions_called(message)) == ((), "R", [CALL])
    assert not listed(conversation, "unread")


def test_a_reasoning_item_belongs_to_the_answer_after_it():
    output = [{"type": "reasoning", "summary": [text("R", "summary_text")]}, said("assistant", "A")]
    expected = parse({"messages": [said("user", "Q"), said("assistant", "A", reasoning_content="R")]})
    assert parse({"input": "Q", "response": {"output": output}}) == expected


@pytest.mark.parametrize(
    "part",
    [
        {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()},
        },
        {"inlineData": {"mimeType": "image/png", "data": base64.b64encode(PNG).decode()}},
        {"image": {"format": "png", "source": {"bytes": base64.b64encode(PNG).decode()}}},
    ],
)
def test_each_apis_image_is_read_in_a_question_and_in_a_result(part):
    assert turns(parse(chat([part, {"text": "Q"}])))[0] == ["user", ("image", PNG), "Q"]
    results = [{"type": "tool_result", "tool_use_id": "t0", "content": [part]}, text("And now?")]
    row = {"messages": [*ANTHROPIC["messages"][:2], said("user", results)]}
    assert turns(parse(row))[2:] == [["tool", ("image", PNG)], ["user", "And now?"]]


def test_geminis_video_keeps_its_range():
    part = {"fileData": {"mimeType": "video/mp4", "fileUri": "a.mp4"}, "videoMetadata": {"startOffset": "2s"}}
    [item] = parse({"contents": [{"role": "user", "parts": [part]}, GEMINIS_ANSWER]}).media
    assert (item.kind, item.source, item.start) == ("video", "/data/a.mp4", 2)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (chat(answer=json.dumps(CALL)), {}),
        (chat(answer=json.dumps(CALL | {"name": "Ann"}), tools=[TOOL]), {}),
        (chat(answer=f"Write {TAGGED_CALL} to call it.", tools=[TOOL]), {}),
        (chat(TAGGED_RESULT, tools=[TOOL]), {}),
        ({"messages": exchange(TAGGED_CALL, RESULT, "Call tide_at within <tool_call> tags.")}, {}),
        (LAYOUTS["tags throughout"], {"ignore": ("tools",)}),
    ],
)
def test_other_text_stays_text(row, options):
    assert turns(parse(row, **options)) == [[message["role"], message["content"]] for message in row["messages"]]


def test_a_column_that_only_has_the_name_of_tools_can_be_ignored():
    with pytest.raises(BadSampleError, match="the list of tools") as error:
        parse(row := chat(functions=["sort", "main"]))
    assert parse(row, **remedy(error, "ignore")) == parse(chat())
