"""Whatever the filter lets a model say fits the schema, and it lets the model say what fits."""

import json
import random

import pytest
from jsonschema import Draft202012Validator
from replies import END, QUOTE, REQUIRED, record, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
THINKING = "<|im_start|>assistant\n<think>\n"
TREE = {
    "$defs": {"a/b c": record(["next"], n=INTEGER, next={"items": {"$ref": "#/$defs/a~1b%20c"}})},
    "$ref": "#/$defs/a~1b%20c",
    "description": "a tree",
}
SHAPES = {"oneOf": [record(kind={"const": "dot"}), record(kind={"enum": ["box"]}, side=INTEGER)]}

# Each with values that must get through.
SCHEMAS = [
    ({"type": "object"}, [{}, {"a": [1, {"b": None}], "": 'é"\\\n😀', "c": -1.5e-7}]),
    (True, [0, "a", [], False]),
    (record(["b", "d"], a=STRING, b=INTEGER, c=True, d=False), [{"a": "", "c": 1}]),
    (record(["a", "b", "c"], a=INTEGER, b=INTEGER, c=INTEGER), [{}, {"b": 1}, {"a": 1, "c": 2}]),
    ({"required": ["k"], "additionalProperties": INTEGER, "type": "object"}, [{"k": 1}]),
    ({"type": "string", "minLength": 2, "maxLength": 3, "format": "date"}, ["水車", "\n\\😀"]),
    ({"type": "integer", "minimum": -12, "exclusiveMaximum": 1000}, [-12, 0, 999]),
    ({"type": "number", "exclusiveMinimum": 0.1, "maximum": 0.3}, [0.3, 0.10001]),
    ({"type": "number", "minimum": 0}, [0, 1766664000.25]),
    (
        {"enum": ["a", 'b"', 0.1, None, [1, {"k": "v", "l": []}]]},
        ['b"', 0.1, [1, {"k": "v", "l": []}]],
    ),
    ({"enum": ["a", "bb", 3, 4], "minLength": 2, "maximum": 3}, ["bb", 3]),
    ({"prefixItems": [STRING, INTEGER], "items": False, "type": "array"}, [[], ["a"], ["a", 1]]),
    ({"items": {"anyOf": [INTEGER, {"type": "number"}]}, "minItems": 20}, [[1] * 40]),
    ({"anyOf": [{"maxLength": 1, "type": "string"}, {"const": "mill wheel"}]}, ["mill wheel"]),
    (
        {"allOf": [record(a=STRING), record(b={"type": ["null", "boolean"]})]},
        [{"a": "", "b": None}],
    ),
    (TREE, [{"n": 1, "next": [{"n": 2, "next": []}, {"n": 3}]}]),
    (SHAPES, [{"kind": "dot"}, {"kind": "box", "side": 2}]),
]


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    def some(**keywords):
        return {name: value for name, value in keywords.items() if rng.random() < 0.6}

    low, least = rng.choice([-1000, -2.5, -1, 0, 0.001, 7, 99.5, 1e9]), rng.randrange(3)
    high, most = low + rng.choice([2, 10.25, 1e4]), least + rng.randrange(4)
    match rng.randrange(7 if depth < 3 else 4):
        case 0:
            ends = rng.choice([("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum")])
            return {"type": rng.choice(["integer", "number"])} | some(
                **{ends[0]: low, ends[1]: high}
            )
        case 1:
            return STRING | some(minLength=least, maxLength=most)
        case 2:
            return {"enum": rng.sample(["a", "a b", 'é"\n', 1.5, True, None, [0], {"k": "v"}], 3)}
        case 3:
            return {"type": ["boolean", "null"]}
        case 4:
            prefix = [inner() for _ in range(rng.randint(1, 2))]
            return {"type": "array"} | some(
                items=inner(), prefixItems=prefix, minItems=least, maxItems=most
            )
        case 5:
            return record(
                rng.sample(["a", "ab", "Z é"], least),
                **{"ab": inner(), "a": inner(), "Z é": inner()},
            )
        case _:
            return {
                "anyOf": [{"items": inner(), "type": "array"}, record(a=inner()), {"type": "null"}]
            }


def walks(model, requests):
    closers = [*model.markers.values(), *model.encode('"]},0'), model.ids[b"\n</parameter>\n"]]
    requests = [{**request, "seed": i, "closers": closers} for i, request in enumerate(requests)]
    replies = model.follow_all(requests)
    assert [(q, r.error) for q, r in zip(requests, replies, strict=True) if r.error] == []
    ended = [(q, r) for q, r in zip(requests, replies, strict=True) if r.ending != "cut"]
    assert len(ended) > 0.95 * len(replies)
    return ended


def test_random_walks_fit_the_schema(dialects):
    rng = random.Random(1)
    schemas = [schema for schema, _ in SCHEMAS] * 12 + [random_schema(rng) for _ in range(300)]
    for request, reply in walks(dialects["list"], [{"schema": schema} for schema in schemas]):
        assert Draft202012Validator(request["schema"]).is_valid(json.loads(reply.text)), request


@pytest.mark.parametrize("dialect", ["xml", "json", "gemma", "list", "plain"])
def test_random_walks_make_calls_that_fit(dialects, dialect):
    rng, requests = random.Random(dialect), []
    for _ in range(150):
        one = record(["b"], a=random_schema(rng, 1), b=random_schema(rng, 1), c=True)
        schemas = {"one": one, "once": rng.choice([TREE, SHAPES]), "rest": {}}
        tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]
        choice = rng.choice([{"tool_use": REQUIRED}, {"tool": "one"}])
        requests.append(
            {"tools": tools, "schemas": schemas, "prompt": "</think><channel|>", **choice}
        )
    for request, reply in walks(dialects[dialect], requests):
        assert (reply.ending, reply.text.strip(), len(reply.calls)) == (
            "calls",
            "",
            len(reply.begun),
        )
        for name, arguments in reply.calls:
            assert name == request.get("tool", name)
            assert Draft202012Validator(request["schemas"][name]).is_valid(arguments), request


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 2}])
def test_values_that_fit_get_through(dialects, style):
    model = dialects["xml"]
    cases = [(s, json.dumps(v, ensure_ascii=False, **style)) for s, all_ in SCHEMAS for v in all_]
    replies = model.follow_all(
        {"schema": schema, "tokens": model.encode(text + END, True)} for schema, text in cases
    )
    assert [(r.error, r.text) for r in replies] == [(None, text) for _, text in cases]


@pytest.mark.parametrize(
    ("dialect", "output"),
    [
        (
            "xml",
            "<tool_call>\n<function=f>\n<parameter=z>\n a\n\n</parameter>\n"
            "<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "json",
            '<tool_call>\n{"name": "f", "arguments": {"z": " a\\n", "b": true}}\n</tool_call>',
        ),
        ("gemma", f"<|tool_call>call:f{{b:true,z:{QUOTE} a\n{QUOTE}}}<tool_call|>"),
        ("list", '<|tool_call|>[{"name": "f", "arguments": {"z": " a\\n", "b": true}}]'),
    ],
)
def test_a_required_call_is_spelled_as_the_template_spells_it(dialects, dialect, output):
    options = {"tools": [tool("f", record(z=STRING, b={"type": "boolean"}))], "tool": "f"}
    reply = dialects[dialect].follow(output + END, **options)
    assert (reply.error, reply.calls) == (None, [("f", {"z": " a\n", "b": True})])
    assert dialects[dialect].follow("No.", **options).error == "filtered out"


@pytest.mark.parametrize(
    ("dialect", "prompt", "before"),
    [
        ("xml", THINKING, "Hm {\n</think>\n\n"),
        ("json", "", "<think>\nHm {\n</think>\n\n"),
        ("gemma", "", "<|channel>thought\nHm {<channel|>"),
    ],
)
def test_reasoning_is_free_but_cannot_end_the_turn(dialects, dialect, prompt, before):
    model, options = dialects[dialect], {"prompt": prompt, "schema": record(a=STRING)}
    for _, reply in walks(model, [{"tokens": before, **options}] * 10):
        assert (reply.reasoning, list(json.loads(reply.text))) == ("Hm {", ["a"])
    assert model.follow(before.partition("{")[0] + END, **options).error == "filtered out"


def test_with_tools_and_a_schema_the_model_chooses(dialects):
    request = {"tools": [tool("f", {})], "schema": INTEGER, "prompt": "</think>"}
    assert {reply.ending for _, reply in walks(dialects["json"], [request] * 40)} == {
        "turn",
        "calls",
    }


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def doubling(depth):
    refer = [{"$ref": f"#/$defs/{i}"} for i in range(depth + 1)]
    levels = {str(i): {"anyOf": [refer[i + 1]] * 2} for i in range(depth)}
    return {"$defs": levels | {str(depth): False}, **refer[0]}


REFUSED = [
    ({"pattern": "a+"}, '"pattern" cannot be enforced'),
    (record(a={"items": {"multipleOf": 2}}), '"multipleOf" cannot be enforced'),
    ({"uniqueItems": True}, '"uniqueItems" cannot be enforced'),
    ({"oneOf": [INTEGER, {"type": "number"}]}, '"oneOf"'),
    ({"allOf": [{"minimum": 1}, {"minimum": 2}]}, '"minimum" cannot be enforced in two'),
    ({"allOf": [record(a=STRING), {"additionalProperties": False}]}, '"additionalProperties"'),
    ({"const": [1], "items": STRING}, '"items" cannot be enforced beside'),
    ({"$ref": "other.json"}, "within the schema"),
    ({"minLength": "3"}, '"minLength" has the wrong kind'),
    ({"items": [STRING]}, '"items" has the wrong kind'),
    ({"type": "text"}, '"type"'),
    (record(a=1), "an object or a boolean"),
    ("{", "must be JSON"),
    (record(me={"$ref": "#"}), "no value fits"),
    ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value fits"),
    ({"items": False, "minItems": 2}, "no value fits"),
    ({"$ref": "#"}, "64 deep"),
    (nested(65), "64 deep"),
    (doubling(25), "too many alternatives"),
    ({"enum": list(range(1001))}, "at most 1000"),
    (record(**{f"k{i}": {"enum": list(range(99))} for i in range(999)}), "too large"),
    ({"title": "x" * 2**20}, "at most 1M"),
]


def test_what_cannot_be_enforced_is_refused_by_name(dialects):
    replies = dialects["xml"].follow_all({"schema": schema} for schema, _ in REFUSED)
    assert [
        (m, r.error) for (_, m), r in zip(REFUSED, replies, strict=True) if m not in str(r.error)
    ] == []


def test_only_a_strict_tool_is_refused_for_a_keyword(dialects):
    model, schema = dialects["json"], record(a={"type": "string", "pattern": "b"})
    assert model.follow(tools=[tool("f", schema)], tool="f").error is None
    error = model.follow(tools=[tool("f", schema, strict=True)], tool="f").error
    assert error == 'the tool f: the keyword "pattern" cannot be enforced'


def test_a_call_that_cannot_be_made_is_refused(dialects):
    tools = [tool("f", {}), tool("a>b", {})]
    assert "not among" in dialects["xml"].follow(tools=tools, tool="g").error
    assert "cannot spell" in dialects["xml"].follow(tools=tools, tool="a>b").error
    assert "no tool" in dialects["xml"].follow(tool_use=REQUIRED).error
