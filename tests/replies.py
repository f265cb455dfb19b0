"""Tokenizers in each dialect, and the way to drive_reply, for the tests of replies and grammars."""

import json
import re
import subprocess
from dataclasses import dataclass, field

from tokenizers import Tokenizer, models, pre_tokenizers

REASONING, TEXT, CALL, ARGUMENTS, CALL_END = range(5)
ENDINGS = ["none", "turn", "calls", "stop", "cut"]
NO_TOOLS, REQUIRED = 1, 2
QUOTE = '<|"|>'
END = "<|im_end|>"

# What the template says of calls, then the markers that are added tokens, then the control tokens.
QWEN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
DIALECTS = {
    "xml": ("<tool_call><function=", QWEN_MARKERS, []),
    "json": ("<tool_call>", QWEN_MARKERS, []),
    "gemma": (
        "<|tool_call>",
        ["<|tool_call>", "<tool_call|>", QUOTE],
        ["<|channel>", "<channel|>", "<|tool_response>"],
    ),
    "list": ("<|tool_call|>", [], ["<|tool_call|>"]),
    "plain": ("", [], []),
}

# Tokens that straddle the joints of every syntax, or begin or end inside a character.
JOINTS = r"""{" ": ", "} "] }, ]} [{ {} [] "" ":" "," \" \\ \n \u \ud \u00 e9 00 12 -1 .5 0. e+
    </ ></ parameter > </parameter> <parameter= function call: name arguments true false null True
    None mill wheel é 水車 😀 a" a\ a> a,b a:b a} 999999"""
WORDS = [
    *JOINTS.split(),
    *['": "', '", "', "\n\n", "\n  ", ",\n", "\n</", ">\n", " wheel", "  ", "\n</parameter>\n"],
]
PIECES = [w.encode() for w in WORDS] + [
    b"\xe6\xb0",
    b"\xb4\xe8",
    b'\x8a"',
    b"a\xf0\x9f",
    b"\x98\x80",
]

BYTE = re.compile(b".", re.DOTALL)
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
ALPHABET = {b: chr(b) for b in PRINTABLE} | {
    b: chr(256 + i) for i, b in enumerate(b for b in range(256) if b not in PRINTABLE)
}


def any_of(spellings):
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(b"(%s)" % b"|".join(map(re.escape, longest_first)))


@dataclass
class Call:
    name: str
    text: str = ""
    finished: bool = False


@dataclass
class Reply:
    pieces: list
    tokens: list
    error: str | None
    ending: str
    stop: int
    finished: int
    reasoning_tokens: int
    reasoning: str = ""
    text: str = ""
    begun: list[Call] = field(default_factory=list)

    def __post_init__(self):
        self.ending = ENDINGS[self.ending]
        for kind, text, _ in self.pieces:
            assert text or kind == CALL_END
            if kind == REASONING:
                self.reasoning += text
            elif kind == TEXT:
                self.text += text
            elif kind == CALL:
                self.begun.append(Call(text))
            else:
                assert not self.begun[-1].finished
                self.begun[-1].text += text
                self.begun[-1].finished = kind == CALL_END

    @property
    def calls(self):
        return [(call.name, json.loads(call.text)) for call in self.begun if call.finished]


class Dialect:
    def __init__(self, driver, folder, name):
        template, markers, controls = DIALECTS[name]
        spelled = sorted({*(bytes([b]) for b in range(256)), *PIECES})
        self.ids = {piece: i for i, piece in enumerate(spelled)}
        vocab = {"".join(ALPHABET[b] for b in piece): i for piece, i in self.ids.items()}
        tokenizer = Tokenizer(models.BPE(vocab, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.add_tokens(markers)
        controls = [*controls, "<|im_start|>", END]
        tokenizer.add_special_tokens(controls)
        self.markers = {m.encode(): tokenizer.token_to_id(m) for m in markers + controls}
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text("{}")
        (folder / "chat_template.jinja").write_text(template)
        self.marker, self.longest = any_of(self.markers), any_of(self.ids)
        self.spellings = {i: piece for piece, i in (self.ids | self.markers).items()}
        self.command = [*driver, folder]

    def encode(self, text, longest=False):
        """Markers become their tokens; the rest is a token a byte, or the longest that fit."""
        parts = self.marker.split(text.encode())
        return [
            token
            for part in parts
            for token in (
                [self.markers[part]]
                if part in self.markers
                else map(self.ids.get, (self.longest if longest else BYTE).findall(part))
            )
        ]

    def decode(self, tokens):
        return b"".join(map(self.spellings.get, tokens))

    def follow_all(self, requests):
        lines = []
        for request in requests:
            line = dict(request)
            for name in {"tools", "schema"} & line.keys():
                line[name] = line[name] if isinstance(line[name], str) else json.dumps(line[name])
            for name in {"tokens", "prompt"} & line.keys():
                line[name] = self.encode(line[name]) if isinstance(line[name], str) else line[name]
            lines.append(json.dumps(line))
        done = subprocess.run(self.command, input="\n".join(lines).encode(), capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        replies = [Reply(**json.loads(line)) for line in done.stdout.splitlines()]
        assert len(replies) == len(lines)
        return replies

    def follow(self, tokens="", **options):
        return self.follow_all([{"tokens": tokens, **options}])[0]


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}
