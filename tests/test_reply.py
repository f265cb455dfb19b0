"""A reply's tokens become reasoning, text and calls, wherever they part and wherever they stop."""

import json
import random

import pytest
from replies import ARGUMENTS, END, NO_TOOLS, QUOTE, record, tool

STRING = {"type": "string"}
GRIND = record(
    text=STRING,
    code=STRING,
    fine={"type": "boolean"},
    kg={"type": "number"},
    sacks={"type": "array"},
    note={"anyOf": [STRING, {"type": "null"}]},
    grade={"$ref": "#/$defs/grade"},
) | {"$defs": {"grade": {"enum": ["1", "2"]}}}
TOOLS = [tool("grind", GRIND), tool("rest", {})]
CLOSERS = dict.fromkeys(["xml", "json", "plain"], b"</tool_call>")
CLOSERS |= {"gemma": b"<tool_call|>", "list": b"},"}
THINKING = "<|im_start|>assistant\n<think>\n"


def xml(name="grind", **values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def gemma(text):
    return f"<|tool_call>call:{text.replace('«', QUOTE).replace('»', QUOTE)}<tool_call|>"


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def case(dialect, output, prompt="", reasoning="", text="", calls=()):
    return dialect, prompt, output, reasoning, text, list(calls)


def call(dialect, output, **arguments):
    return case(dialect, output, calls=[("grind", arguments)])


TRICKY = 'a "b" \\n\t</parameter> <b> </function> <b></tool_call>é水😀'
CASES = {
    "text": case("xml", " Où est 水車? \n", text=" Où est 水車? \n"),
    "opened by the prompt": case("xml", "Hm.\n\nSo\n</think>\n\nYes", THINKING, "Hm.\n\nSo", "Yes"),
    "opened by the model": case("json", "\n<think>\nHm\n</think>\n\nYes", "", "Hm", "Yes"),
    "closed by the prompt": case("xml", "<think>", THINKING + "\n</think>\n\n", text="<think>"),
    "an earlier turn's": case("xml", "Yes", f"<think>{END}<|im_start|>assistant\n", text="Yes"),
    "markers spoken of": case("xml", "Use <think>, </think>", text="Use <think>, </think>"),
    "gemma's channel": case("gemma", "<|channel>thought\nHm\n<channel|>Yes", "", "Hm", "Yes"),
    "gemma's, in the prompt": case("gemma", "thought so", "<|channel>thought\n", "thought so"),
    "indent and last line": call("xml", xml(text="\n  x = 1\n"), text="\n  x = 1\n"),
    "typed by the schema": call(
        "xml",
        xml(fine="True", code="007", text="true", kg="-1.5e3", grade="2", note="None"),
        **{"fine": True, "code": "007", "text": "true", "kg": -1500, "grade": "2", "note": None},
    ),
    "not of its type": call("xml", xml(kg="007", note="12", text=""), kg="007", note="12", text=""),
    "containers": call(
        "xml",
        xml(sacks="[1, {'a': None}]", other='{"b": 2}'),
        sacks=[1, {"a": None}],
        other={"b": 2},
    ),
    "tags in a value": call("xml", xml(text=TRICKY, kg=1), text=TRICKY, kg=1),
    "a tag left out": call("xml", xml(text="a").replace("</parameter>\n", ""), text="a"),
    "no closing marker": call("xml", xml(kg=1).removesuffix("</tool_call>"), kg=1),
    "inside open reasoning": case(
        "xml",
        "Hm\n" + xml(kg=1, text="a"),
        THINKING,
        "Hm",
        calls=[("grind", {"kg": 1, "text": "a"})],
    ),
    "text and two calls": case(
        "xml",
        f"Hm</think>\n\nOk.\n\n{xml('rest')}\n{xml(kg=2)}\n",
        *[THINKING, "Hm", "Ok.", [("rest", {}), ("grind", {"kg": 2})]],
    ),
    "json": call(
        "json",
        tagged(json.dumps({"name": "grind", "arguments": {"text": TRICKY, "sacks": [0, [], {}]}})),
        text=TRICKY,
        sacks=[0, [], {}],
    ),
    "the name last": call("json", tagged('{"arguments": {"name": 1}, "name": "grind"}'), name=1),
    "no arguments": call("json", tagged('{"name": "grind"}')),
    "loose json": call(
        "json",
        tagged(r"""{'name': 'grind', 'arguments': {'text': 'it\'s \d \ud83d!""" + "\n',}}"),
        text="it's \\d \ufffd!\n",
    ),
    "gemma nested": call(
        "gemma",
        gemma('grind{a:{b:«} "x", \\n»,c:[1,-2.5,true,«»],«d e»:{}},f:"p}\\"",g:None}'),
        **{"a": {"b": '} "x", \\n', "c": [1, -2.5, True, ""], "d e": {}}, "f": 'p}"', "g": None},
    ),
    "gemma twice": case(
        "gemma",
        gemma("rest{}") + gemma("grind{kg:1}") + "<|tool_response>",
        calls=[("rest", {}), ("grind", {"kg": 1})],
    ),
    "granite": case(
        "list",
        '<|tool_call|>[{"name": "rest", "arguments": {}}, {"name":"grind","arguments":{"kg":1}}]',
        calls=[("rest", {}), ("grind", {"kg": 1})],
    ),
    "granite in letters": call("list", '<tool_call>[{"name": "grind", "arguments": {}}]'),
    "in letters": case(
        "plain",
        "a<<tool " + tagged('{"name": "grind", "arguments": {"a": "</tool_call></"}}') + "<b",
        text="a<<tool<b",
        calls=[("grind", {"a": "</tool_call></"})],
    ),
    "no call after all": case(
        "xml", "<tool_call>Hm</tool_call>!", text="<tool_call>Hm</tool_call>!"
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_whole_and_cut_at_every_place(dialects, name):
    dialect, prompt, output, *expected = CASES[name]
    model = dialects[dialect]
    for longest in (False, True):
        tokens = model.encode(output + END, longest)
        *cuts, whole = model.follow_all(
            {"tokens": tokens[:end], "prompt": prompt, "tools": TOOLS}
            for end in range(len(tokens) + 1)
        )
        assert [whole.reasoning, whole.text, whole.calls] == expected
        assert whole.ending == ("calls" if whole.calls else "turn")
        for end, cut in enumerate(cuts):
            assert cut.ending == "cut" or "<|tool_response>" in output
            assert whole.reasoning.startswith(cut.reasoning.rstrip("\ufffd"))
            closed = model.decode(tokens[:end]).count(CLOSERS[dialect])
            assert cut.finished <= closed
            if dialect in ("plain", "list"):
                continue  # part of a spelled marker is text, if the reply is cut there
            assert whole.text.startswith(cut.text.rstrip("\ufffd\n"))
            for part, full in zip(cut.begun, whole.begun, strict=False):
                assert part.name == full.name
                assert full.text.startswith(part.text.rstrip("\ufffd"))


def test_a_string_streams_as_it_is_written(dialects):
    reply = dialects["xml"].follow(xml(text="x" * 100), tools=TOOLS)
    assert sum(kind == ARGUMENTS for kind, _, _ in reply.pieces) > 100


def test_a_long_call_arrives_exact(dialects):
    text = "".join(random.Random(1).choices(['"', "\\", "\n", "<", "é", "word "], k=30000))
    assert dialects["xml"].follow(xml(text=text), tools=TOOLS).calls == [("grind", {"text": text})]


@pytest.mark.parametrize("body", ['{"a": [1}}', '{"a": "open', "[" * 99, '{"a":' + "[" * 9999])
def test_a_malformed_call_is_not_finished(dialects, body):
    output = tagged('{"name": "grind", "arguments": ' + body) + END
    reply = dialects["json"].follow(output, tools=TOOLS)
    assert ([call.name for call in reply.begun], reply.calls, reply.ending) == (
        ["grind"],
        [],
        "turn",
    )


def test_damaged_calls_finish_only_as_json_objects(dialects):
    rng = random.Random(2)
    for dialect, prompt, output, *_ in CASES.values():
        model, requests = dialects[dialect], []
        for _ in range(40):
            tokens = model.encode(output, longest=True)
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(tokens) + 1)
                tokens[at : at + rng.randint(0, 2)] = [rng.choice([*tokens, rng.randrange(300)])]
            requests.append(
                {"tokens": tokens + model.encode(END), "prompt": prompt, "tools": TOOLS}
            )
        for reply in model.follow_all(requests):
            assert all(isinstance(arguments, dict) for _, arguments in reply.calls)


def test_bytes_are_mended_as_python_mends_them(dialects):
    rng, model = random.Random(3), dialects["plain"]
    edges = b"a\x00\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xe6\xed\xf0\xf4\xf5\xff"
    pieces = [*(bytes([b]) for b in edges), *(p for p in model.ids if len(p) > 1 and max(p) > 127)]
    samples = [rng.choices(pieces, k=8) for _ in range(1000)]
    replies = model.follow_all({"tokens": [model.ids[p] for p in sample]} for sample in samples)
    assert [r.text for r in replies] == [b"".join(s).decode(errors="replace") for s in samples]


def test_the_first_stop_string_to_end_ends_the_text(dialects):
    rng, model = random.Random(4), dialects["plain"]

    def words(most):
        return "".join(rng.choices(["a", "a,b", "é", "水車", "\n", " "], k=rng.randint(1, most)))

    cases = [(words(12), [words(3), words(3)]) for _ in range(500)]
    replies = model.follow_all(
        {"tokens": model.encode(text + END, rng.random() < 0.5), "stops": stops}
        for text, stops in cases
    )
    for (text, stops), reply in zip(cases, replies, strict=True):
        found = [(text.find(stop) + len(stop), i) for i, stop in enumerate(stops) if stop in text]
        index = min(found)[1] if found else 0
        expected = (text.partition(stops[index])[0], "stop" if found else "turn", index)
        assert (reply.text, reply.ending, reply.stop) == expected


def test_stop_strings_leave_reasoning_and_calls_alone(dialects):
    output = f"a.b</think>{xml(text='c.d')}e.f"
    reply = dialects["xml"].follow(output, prompt=THINKING, tools=TOOLS, stops=["."])
    assert (reply.reasoning, reply.calls, reply.text) == ("a.b", [("grind", {"text": "c.d"})], "e")
    assert reply.reasoning_tokens == 4


def test_raw_text_and_spelled_markers_are_only_text(dialects):
    model, output = dialects["xml"], "<think>a</think>\n" + xml("rest")
    assert model.follow(output, raw=True, tools=TOOLS).text == output
    assert model.follow(dialects["plain"].encode(output), tools=TOOLS).text == output


def test_calls_can_be_forbidden_or_held_to_one(dialects):
    model = dialects["xml"]
    assert model.follow(xml("rest")).text == xml("rest")
    assert model.follow(xml("rest"), tools=TOOLS, tool_use=NO_TOOLS).error == "filtered out"
    one = model.follow(xml("rest") * 2, tools=TOOLS, single_call=True)
    assert (one.calls, one.ending) == ([("rest", {})], "calls")


def test_reasoning_ends_at_its_limit(dialects):
    options = {"prompt": THINKING, "reasoning_limit": 3}
    assert dialects["xml"].follow("abc</think>defg", **options).text == "defg"
    assert dialects["xml"].follow("abcd", **options).error == "filtered out"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stops": [""]}, "1 to 1024 bytes"),
        ({"stops": ["a"] * 65}, "at most 64"),
        ({"tools": "{}"}, "array"),
        ({"tools": "[{"}, "must be JSON"),
    ],
)
def test_bad_options_are_refused(dialects, options, message):
    assert message in dialects["xml"].follow(**options).error
