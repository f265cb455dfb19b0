"""Starts servers for the tests, and builds a model that says what a test needs to hear.

Tests import it before pytest loads its fixtures: PYTEST_DONT_REWRITE.
"""

import http.client
import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import anthropic
import gguf
import numpy as np
import openai
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HANG_SECONDS = 120
CONTROL = ["<|im_start|>", "<|im_end|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# As strict as Qwen's, and with the same habit of dropping the reasoning of past questions.
TEMPLATE = """
{%- if reasoning_effort is defined and reasoning_effort not in ('low', 'xhigh') %}
  {{- raise_exception('no such effort') }}
{%- endif %}
{%- set seen = namespace(question=-1) %}
{%- for m in messages %}
  {%- if m.role == 'user' and not m.content.startswith('<tool_response>') %}
    {%- set seen.question = loop.index0 %}
  {%- endif %}
{%- endfor %}
{%- if seen.question < 0 %}{{ raise_exception('no question') }}{% endif %}
{%- if tools %}{{ '<|im_start|>tools\\n' ~ tools|tojson ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'developer' or (m.role == 'system' and not loop.first) %}
    {{- raise_exception('misplaced instructions') }}
  {%- endif %}
  {{- '<|im_start|>' ~ m.role ~ '\\n' }}
  {%- if m.role == 'assistant' and loop.index0 > seen.question %}
    {{- '<think>' ~ m.reasoning_content ~ '</think>' }}
  {%- endif %}
  {{- m.content|trim }}
  {%- for call in m.tool_calls %}
    {{- '<tool_call>\\n<function=' ~ call.function.name ~ '>\\n' }}
    {%- for key, value in call.function.arguments|items %}
      {{- '<parameter=' ~ key ~ '>\\n' ~ value ~ '\\n</parameter>\\n' }}
    {%- endfor %}
    {{- '</function>\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\\n' ~ reasoning_effort ~ '<think>' }}
  {%- if enable_thinking is false %}{{ '</think>' }}{% endif %}
{%- endif %}
"""

THOUGHT = ["<think>", "Let me", " think.", "</think>"]
END = "<|im_end|>"


def call(name, *body):
    return ["<tool_call>", f"\n<function={name}>\n", *body, "</function>\n", "</tool_call>"]


GRIND = call(
    "grind",
    "<parameter=fine>\nTr",
    "ue\n</parameter>\n<parameter=code>\n00",
    "7\n</parameter>\n<parameter=text>\n  a\n",
    "\n</parameter>\n",
)
GROUND = {"fine": True, "code": "007", "text": "  a\n"}

# Each entry is a token, and the first script is the one that the model follows by itself.
SCRIPTS = {
    "greeting": [*THOUGHT, "The wheel", " turns", " slowly.", END],
    "call": [*THOUGHT, "On it.", *GRIND, END],
    "two calls": [*THOUGHT, *GRIND, "\n\n", *call("mill__sift"), END],
    "call in thought": ["<think>", "Now:", *GRIND, END],
    "patch": [*THOUGHT, *call("patch", '<parameter=input>\n+ "a"\n</parameter>\n'), END],
    "bytes": [*THOUGHT, b"ok \xf0\x9f", b"\x98\x80 \xff", b"\x00 \xe2\x82", END],
    "endless": [*THOUGHT, " and on", " and on"],
}


def spell(piece):
    if piece in CONTROL + MARKERS:
        return piece
    letters = gguf.vocab.bytes_to_unicode()
    return "".join(letters[byte] for byte in (piece if type(piece) is bytes else piece.encode()))


def make_tokenizer():
    pieces = [bytes([byte]) for byte in range(256)] + [p for s in SCRIPTS.values() for p in s]
    words = dict.fromkeys(spell(piece) for piece in pieces if piece not in CONTROL + MARKERS)
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens(MARKERS)
    return tokenizer


TOKENIZER = make_tokenizer()


def token(piece):
    return TOKENIZER.token_to_id(spell(piece))


def script(name):
    """The request's fields that steer the model along a script. Where a token occurs twice, the
    penalty makes the model take the way that it has not yet gone."""
    bias = {str(token(piece)): 8 for piece in SCRIPTS[name] if piece != END}
    return {"logit_bias": bias | {str(token(END)): 7}, "presence_penalty": 2}


def write_scripted_model(folder):
    """A Llama whose layer adds nothing, so that the head alone maps each token to the next."""
    size, width, inner = TOKENIZER.get_vocab_size(), 320, 32
    follows = np.zeros((size, width), np.float32)
    follows[token(END)] = 5
    for rank, pieces in reversed(list(enumerate(SCRIPTS.values()))):
        for place in reversed(range(1, len(pieces))):
            follows[token(pieces[place]), token(pieces[place - 1])] = 30 - rank / 8 - place / 64
    weights = {
        "model.embed_tokens": np.eye(size, width),
        "model.norm": np.full(width, width**-0.5),
        "lm_head": follows,
    }
    layer = {"input_layernorm": np.ones(width), "post_attention_layernorm": np.ones(width)}
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        layer[f"{name}_proj"] = np.zeros((inner, width))
    for name in ("self_attn.o", "mlp.down"):
        layer[f"{name}_proj"] = np.zeros((width, inner))
    weights |= {f"model.layers.0.{name}": value for name, value in layer.items()}
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": width, "head_dim": inner}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": inner}
    config |= {"max_position_embeddings": 1 << 20, "rms_norm_eps": 1e-9}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    TOKENIZER.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "scripted"
    folder.mkdir()
    write_scripted_model(folder)
    return folder


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory):
    """Random weights with experts and recurrent layers, under the same template."""
    folder = tmp_path_factory.mktemp("models") / "hybrid"
    shutil.copytree(Path(__file__).parent / "fixtures/models/qwen3_5_moe/hf", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(
        re.sub(r'(max_position_embeddings": )\d+', r"\g<1>65536", config)
    )
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def read_event(response):
    """The next event's name and data, or None at the stream's end."""
    fields = {}
    while (line := response.readline().decode()) not in ("\n", ""):
        name, value = line.removesuffix("\n").split(": ", 1)
        fields[name] = value
    if not fields:
        return None
    return fields.get("event"), fields["data"] if fields["data"] == "[DONE]" else json.loads(
        fields["data"]
    )


class Server:
    """`headrace serve` on a free port of the loopback. It must end with the status 0."""

    def __init__(self, command, log, model, *flags):
        self.log = log
        words = [*command, "serve", model, "--port", 0, "--threads", 1, *flags]
        with log.open("w") as stderr:
            self.process = subprocess.Popen(map(str, words), stderr=stderr)
        wait_until(lambda: " is ready" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()
        self.port = int(re.search(r"listening on \S+:(\d+)", log.read_text())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.open = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.open.close()
        self.stop()

    def stop(self):
        self.process.terminate()
        try:
            assert self.process.wait(HANG_SECONDS) == 0, self.log.read_text()
        finally:
            self.process.kill()

    def client(self, sdk, key="none"):
        """The SDK checks every reply against its types."""
        kind, path = (openai.OpenAI, "/v1") if sdk is openai else (anthropic.Anthropic, "")
        direct = sdk.DefaultHttpxClient(trust_env=False)
        return self.open.enter_context(
            kind(
                base_url=self.url + path,
                api_key=key,
                max_retries=0,
                http_client=direct,
                _strict_response_validation=True,
            )
        )

    def connect(self):
        address = ("127.0.0.1", self.port)
        return self.open.enter_context(socket.create_connection(address, HANG_SECONDS))

    def begin(self, path, body=None, method=None, **headers):
        """Sends a request, and returns the connection without waiting."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=HANG_SECONDS)
        self.open.callback(connection.close)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def send(self, *args, **headers):
        connection = self.begin(*args, **headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def ask(self, path, body=None, status=200, **headers):
        response = self.send(path, body, **headers)
        assert response.status == status, response.body
        return json.loads(response.body)

    def events(self, path, body):
        response = self.begin(path, body | {"stream": True}).getresponse()
        assert response.headers["Content-Type"] == "text/event-stream", response.read()
        return list(iter(lambda: read_event(response), None))

    def prompt(self, **body):
        """The tokens and the text of a conversation, as the model would read it."""
        tokens = self.ask("/tokenize", body)["tokens"]
        return tokens, self.ask("/detokenize", {"tokens": tokens})["content"]

    def wait_for(self, running, queued=0):
        wanted = {"running": running, "queued": queued}
        wait_until(lambda: self.ask("/state")["requests"] == wanted)


@pytest.fixture(scope="session")
def serve(command, tmp_path_factory):
    return lambda *args: Server(command, tmp_path_factory.mktemp("server") / "log", *args)


@pytest.fixture(scope="module")
def server(serve, scripted_model):
    with serve(scripted_model, "--ctx", 4096, "--parallel", 2) as running:
        yield running


def user(text="Hello"):
    return {"role": "user", "content": text}


# The least that each route takes.
BODIES = {
    "/v1/chat/completions": {"messages": [user()]},
    "/v1/completions": {"prompt": [token("</think>")]},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": [user()], "max_tokens": 1 << 20},
}
