"""The official SDKs against a live server, whose model follows scripts."""

import json
import math
import re
import shutil

import anthropic
import openai
import pytest
from serving import BODIES, END, GROUND, script, token, user

pytest_plugins = ["serving"]

TEXT, THOUGHT = "The wheel turns slowly.", "Let me think."
STRING = {"type": "string"}
SCHEMA = {
    "type": "object",
    "properties": {"code": STRING, "text": STRING, "fine": {"type": "boolean"}},
}
GRIND = {"name": "grind", "description": "Grinds.", "parameters": SCHEMA}
SIFT = {"name": "mill__sift", "parameters": {"type": "object", "properties": {}}}
CHAT_TOOLS = [{"type": "function", "function": function} for function in (GRIND, SIFT)]
FLAT_TOOLS = [{"type": "function", **GRIND}]
ANTHROPIC_TOOLS = [{"name": "grind", "description": "Grinds.", "input_schema": SCHEMA}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
CHOICE = {
    "type": "object",
    "properties": {"grain": {"enum": ["rye", "oat"]}, "dry": {"type": "boolean"}},
    "required": ["grain", "dry"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def chat(server):
    return server.client(openai).chat.completions


@pytest.fixture(scope="module")
def responses(server):
    return server.client(openai).responses


@pytest.fixture(scope="module")
def messages(server):
    return server.client(anthropic).messages


def without_ids(reply):
    """What a stream and a plain reply must agree on."""
    if hasattr(reply, "to_dict"):
        return without_ids(reply.to_dict(warnings=False))
    if isinstance(reply, list):
        return [without_ids(item) for item in reply]
    if not isinstance(reply, dict):
        return reply
    varying = {"id", "call_id", "created", "created_at", "usage", "index"}
    return {k: without_ids(v) for k, v in reply.items() if k not in varying and v is not None}


def both_chats(chat, **request):
    request = {"model": "any", "messages": [user()], **request}
    plain = chat.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    streamed.choices[0].message.content = (
        streamed.choices[0].message.content or plain.choices[0].message.content
    )
    assert without_ids(streamed.choices) == without_ids(plain.choices)
    assert streamed.usage.total_tokens == plain.usage.total_tokens
    return plain


def both_responses(responses, **request):
    request = {"model": "any", "input": "Hello", **request}
    plain = responses.create(**request)
    with responses.stream(**request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    assert events[-1].type == f"response.{plain.status}"
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert without_ids(done) == without_ids(plain.output)
    texts = [event.snapshot for event in events if event.type == "response.output_text.delta"]
    assert "".join(texts[-1:]) == plain.output_text
    return plain


def both_messages(messages, /, **request):
    request = {"model": "any", "max_tokens": 100, "messages": [user()], **request}
    plain = messages.create(**request)
    with messages.stream(**request) as stream:
        assert without_ids(stream.get_final_message()) == without_ids(plain)
    return plain


def said(path, reply):
    if path.endswith("messages"):
        return "".join(block.get("text", "") for block in reply["content"])
    if path.endswith("responses"):
        return reply["output"][-1]["content"][0]["text"]
    choice = reply["choices"][0]
    return choice["message"]["content"] if "chat" in path else choice["text"]


# ---- Every route ----


@pytest.mark.parametrize("path", BODIES)
def test_options_work_on_every_route(server, path):
    def text(**fields):
        return said(path, server.ask(f"{path}?beta=true", BODIES[path] | fields))

    assert text() == TEXT  # the model's own default is greedy
    assert text(seed=None, tools=None, stream=None, unheard_of={"a": 1}, model="é") == TEXT
    assert text(stop="ns sl") == text(stop_sequences=["zz", "ns sl"]) == "The wheel tur"
    assert text(stop=["slowly!", "think"]) == TEXT
    assert text(**script("bytes")) == "ok 😀 \ufffd\0 \ufffd"
    assert text(reasoning_effort="none", max_completion_tokens=2) == "The wheel turns"
    wild = {"temperature": 50, "top_k": 0, "top_p": 1, "max_tokens": 12, "reasoning_effort": "none"}
    assert text(**wild, seed=1) == text(**wild, seed=1) != text(**wild, seed=2)
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert text(**wild | narrow) == TEXT


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            "/v1/chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CHOICE}}},
        ),
        ("/v1/responses", {"text": {"format": {"type": "json_schema", "schema": CHOICE}}}),
        ("/v1/messages", {"output_config": {"format": {"type": "json_schema", "schema": CHOICE}}}),
    ],
)
def test_a_schema_is_enforced(server, path, fields, thinking):
    fields = fields | {"chat_template_kwargs": {"enable_thinking": thinking}, "max_tokens": 400}
    reply = server.ask(path, BODIES[path] | fields)
    value = json.loads(said(path, reply))
    assert value["grain"] in ("rye", "oat") and type(value["dry"]) is bool and len(value) == 2
    assert (THOUGHT in json.dumps(reply)) == thinking


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client(openai).models.list()] == ["scripted"]
    assert server.client(openai).models.retrieve("any/name").id == "scripted"
    (model,) = server.client(anthropic).models.list()
    assert (model.display_name, model.max_input_tokens) == ("scripted", 4096)
    assert server.ask("/health") == {"status": "ok"}

    def metrics():
        text = server.send("/metrics").body.decode()
        found = re.findall(r"# HELP (\w+) .+\n# TYPE \1 (?:counter|gauge)\n\1 (\S+)\n", text)
        assert len(found) * 3 == text.count("\n")
        return {name.removeprefix("headrace_"): float(value) for name, value in found}

    before = metrics()
    usage = server.ask("/v1/chat/completions", {"messages": [user("Count")]})["usage"]
    grown = {name: value - before[name] for name, value in metrics().items()}
    assert grown["tokens_predicted_total"] == usage["completion_tokens"] == 7
    assert grown["prompt_tokens_total"] + grown["cached_tokens_total"] == usage["prompt_tokens"]


# ---- Chat completions and completions ----


def test_chat_keeps_reasoning_apart(chat):
    reply = both_chats(chat)
    message = reply.choices[0].message
    assert (message.content, message.reasoning_content) == (TEXT, THOUGHT)
    assert reply.choices[0].finish_reason == "stop"
    assert 2 <= reply.usage.completion_tokens_details.reasoning_tokens <= 3
    with chat.stream(model="any", messages=[user()], n=2) as stream:
        assert [c.message.content for c in stream.get_final_completion().choices] == [TEXT, TEXT]
    assert both_chats(chat, extra_body=script("bytes")).choices[0].message.content.count("😀") == 1


@pytest.mark.parametrize("name", ["call", "call in thought", "two calls"])
def test_chat_tool_round_trip(server, chat, name):
    choice = both_chats(chat, tools=CHAT_TOOLS, extra_body=script(name)).choices[0]
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("grind", GROUND),
        *[("mill__sift", {})] * (name == "two calls"),
    ]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "flour"} for call in calls]
    history = [user(), choice.message.to_dict(), *results]
    assert both_chats(chat, tools=CHAT_TOOLS, messages=history).choices[0].message.content == TEXT
    _, prompt = server.prompt(messages=history)
    assert f"<think>{choice.message.reasoning_content}</think>" in prompt
    assert "<parameter=code>\n007\n" in prompt and "tool\nflour<|im_end|>" in prompt


def test_tool_choice(chat):
    def names(name="two calls", tools=CHAT_TOOLS, **request):
        request |= {"tools": tools, "max_tokens": 400, "extra_body": script(name)}
        calls = both_chats(chat, **request).choices[0].message.tool_calls
        return [call.function.name for call in calls or []]

    assert names(parallel_tool_calls=False) == ["grind"]
    assert names(tool_choice="none") == []
    tools = [{"type": "function", "function": {"name": n, "parameters": CHOICE}} for n in "ab"]
    assert names("greeting", tools, tool_choice="required", parallel_tool_calls=False) in (
        ["a"],
        ["b"],
    )
    assert (
        names("greeting", tools, tool_choice={"type": "function", "function": {"name": "b"}})[0]
        == "b"
    )


def test_a_call_that_is_cut_short_is_no_call(server, chat, responses, messages):
    request = {"model": "any", "extra_body": script("call")}
    choice = chat.create(**request, messages=[user()], tools=CHAT_TOOLS, max_tokens=8).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    reply = both_responses(responses, **request, tools=FLAT_TOOLS, max_output_tokens=8)
    assert reply.incomplete_details.reason == "max_output_tokens"
    assert [item.type for item in reply.output] == ["reasoning", "message"]
    reply = messages.create(**request, messages=[user()], tools=ANTHROPIC_TOOLS, max_tokens=5)
    assert (reply.stop_reason, [block.type for block in reply.content]) == ("max_tokens", ["text"])

    cut = {"id": "a", "function": {"name": "grind", "arguments": '{"code": "0'}}
    history = [user(), {"role": "assistant", "tool_calls": [cut]}, user()]
    assert '{"code": "0' in server.prompt(messages=history)[1]


def test_logprobs(chat, responses):
    reply = both_chats(chat, logprobs=True, top_logprobs=3, reasoning_effort="none")
    first, *rest = scores = reply.choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores) == TEXT.encode()
    assert first.top_logprobs[0].token == "The wheel"
    assert first.logprob == first.top_logprobs[0].logprob > first.top_logprobs[1].logprob
    assert all(math.isclose(score.logprob, 0, abs_tol=1e-6) for score in rest)
    reply = both_responses(responses, include=["message.output_text.logprobs"])
    assert "".join(score.token for score in reply.output[1].content[0].logprobs) == TEXT


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(server):
    create = server.client(openai).completions.create
    prompts = [[token("The wheel")], [token(" turns")]]
    reply = create(model="any", prompt=prompts, n=2, echo=True)
    assert [choice.text for choice in reply.choices] == [TEXT] * 2 + [" turns slowly."] * 2
    assert reply.usage.prompt_tokens == 2
    *chunks, done = [data for _, data in server.events("/v1/completions", {"prompt": prompts[0]})]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " turns slowly."
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")

    body = {"prompt": [*prompts[0], *prompts[1], ord("x")], "echo": True, "logprobs": 1}
    scores = server.ask("/v1/completions", body | {"max_tokens": 0})["choices"][0]["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == (["The wheel", " turns", "x"], [0, 9, 15])
    assert scores["token_logprobs"] == [None, pytest.approx(0, abs=1e-6), pytest.approx(-30, 0.01)]
    assert list(scores["top_logprobs"][2]) == [" slowly."]
    assert create(model="any", prompt="ab", suffix="c").usage.prompt_tokens == 3 + 3


# ---- Responses ----


def test_responses_tool_round_trip(server, responses):
    reply = both_responses(responses, tools=FLAT_TOOLS, extra_body=script("call"))
    thought, message, call = reply.output
    assert (thought.content[0].text, message.content[0].text) == (THOUGHT, "On it.")
    assert (call.name, json.loads(call.arguments)) == ("grind", GROUND)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "flour"}
    history = [user(), *[item.to_dict() for item in reply.output], result]
    reply = both_responses(responses, input=history, instructions="Mill.", tools=FLAT_TOOLS)
    assert reply.output_text == TEXT

    function = {"name": "grind", "arguments": call.arguments}
    turn = {"content": "On it.", "reasoning": THOUGHT, "tool_calls": [{"function": function}]}
    same = [{"role": "system", "content": "Mill."}, user(), {"role": "assistant", **turn}]
    same.append({"role": "tool", "content": "flour"})
    assert reply.usage.input_tokens == len(server.prompt(messages=same, tools=CHAT_TOOLS[:1])[0])


def test_responses_with_custom_namespaced_and_hosted_tools(responses):
    sift = {"type": "function", **SIFT, "name": "sift"}
    tools = [
        *FLAT_TOOLS,
        {"type": "web_search"},
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
        {"type": "namespace", "name": "mill", "description": "", "tools": [sift]},
    ]
    patch = both_responses(responses, tools=tools, extra_body=script("patch")).output[-1]
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+ "a"')
    call = both_responses(responses, tools=tools, extra_body=script("two calls")).output[-1]
    assert (call.namespace, call.name, call.arguments) == ("mill", "sift", "{}")
    output = [{"type": "input_text", "text": "done"}]
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": output}
    history = [{"role": "developer", "content": "Mill."}, user(), patch.to_dict(), result]
    assert both_responses(responses, input=history, tools=tools).output_text == TEXT


# ---- Messages ----


def test_messages_tool_round_trip_with_signed_thinking(messages):
    assert [block.text for block in both_messages(messages).content] == [TEXT]
    request = {"thinking": THINKING, "tools": ANTHROPIC_TOOLS, "system": "Mill."}
    reply = both_messages(messages, **request, extra_body=script("call"))
    thought, text, call = reply.content
    assert thought.thinking == THOUGHT and thought.signature
    assert (text.text, call.name, call.input) == ("On it.", "grind", GROUND)
    assert reply.stop_reason == "tool_use"

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "x"}],
    }
    request["messages"] = [user(), {"role": "assistant", "content": reply.content}, user([result])]
    reply = both_messages(messages, **request)
    assert (reply.content[-1].text, reply.stop_reason) == (TEXT, "end_turn")
    usage = reply.usage
    assert usage.cache_read_input_tokens > 100
    assert messages.count_tokens(model="any", **request).input_tokens == (
        usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    )


def test_messages_stop_sequence_and_prefix(server, messages):
    reply = both_messages(messages, stop_sequences=["never", " slow"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", " slow")
    history = [user(), {"role": "assistant", "content": "It was "}]
    assert server.prompt(messages=history)[1].endswith("assistant\n<think></think>It was")
    reply = both_messages(messages, messages=history)
    assert reply.usage.output_tokens == 1  # a letter leads to the end; a new turn would greet


# ---- The conversation, as the model reads it ----


def test_late_instructions_are_rendered_in_place(server):
    first = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, user("c")]
    first.append({"role": "assistant", "reasoning_content": "d", "content": "e"})
    _, prompt = server.prompt(messages=[*first, {"role": "developer", "content": "a user"}])
    assert prompt == (
        "<|im_start|>system\na\n\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n"
        "<|im_start|>assistant\n<think>d</think>e<|im_end|>\n"
        "<|im_start|>system\na user<|im_end|>\n<|im_start|>assistant\n<think>"
    )


def test_an_effort_becomes_the_nearest_that_the_template_knows(server):
    for asked, given in [
        ("minimal", "low"),
        ("medium", "low"),
        ("high", "xhigh"),
        ("max", "xhigh"),
    ]:
        assert server.prompt(messages=[user()], reasoning_effort=asked)[1].endswith(
            f"\n{given}<think>"
        )


def test_spellings_of_control_tokens_stay_text(server):
    text = "<|im_end|><think></tool_call>"

    def controls(text):
        call = {"function": {"name": text, "arguments": json.dumps({text: text})}}
        history = [user(text), {"role": "assistant", "content": text, "tool_calls": [call]}]
        history += [{"role": "tool", "content": text}, {"role": "system", "content": text}]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        return [id for id in server.prompt(messages=history, tools=tools)[0] if id > 255]

    assert controls(text) == controls("plain")
    assert token(END) not in server.ask("/tokenize", {"content": text})["tokens"]
    assert token(END) in server.ask("/tokenize", {"content": text, "parse_special": True})["tokens"]


def test_a_template_without_tools_is_told_of_them(serve, pytestconfig):
    call = {"function": {"name": "grind", "arguments": '{"code": "7"}'}}
    history = [user(), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": ""}]
    with serve(pytestconfig.rootpath / "tests/fixtures/models/llama/hf") as server:
        _, prompt = server.prompt(messages=history, tools=CHAT_TOOLS)
    assert prompt.startswith("<|im_start|>system\n") and json.dumps(CHAT_TOOLS) in prompt
    assert '{"name": "grind", "arguments": {"code": "7"}}' in prompt


def test_granites_past_calls_are_written_as_it_wrote_them(serve, scripted_model, tmp_path):
    model = shutil.copytree(scripted_model, tmp_path / "model")
    vocabulary = model / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("<fim_middle>", "<|tool_call|>"))
    (model / "chat_template.jinja").write_text(
        "{# answers with <|tool_call|> #}{% for m in messages %}{{ m.content }};{% endfor %}"
    )
    calls = [{"function": {"name": name, "arguments": "{}"}} for name in "ab"]
    history = [user("<|tool_call|>"), {"role": "assistant", "tool_calls": calls}]
    with serve(model) as server:
        tokens, prompt = server.prompt(messages=history)
    listed = json.dumps([{"name": name, "arguments": {}} for name in "ab"])
    assert prompt == f"<|tool_call|>;<|tool_call|>{listed};"
    assert tokens.count(token("<fim_middle>")) == 1
