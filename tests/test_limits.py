"""Each limit of docs/limits.md, just past its value: a quick refusal in little memory."""

import json
import os
import re
import resource
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from replies import record, tool
from serving import BODIES, user

pytest_plugins = ["serving"]

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "tests" / "fixtures" / "models"
LLAMA = MODELS / "llama" / "model.gguf"
PAGE = (ROOT / "docs" / "limits.md").read_text()
KIB, MIB = 1 << 10, 1 << 20
CPU_SECONDS, MEMORY = 60, 512 * MIB  # with room for a sanitizer


def documented(limit):
    spellings = [f"{limit:,}", f"{limit / KIB:g} KiB", f"{limit / MIB:g} MiB"]
    assert any(re.search(rf" {each}\b(?!,\d)", PAGE) for each in spellings)
    return limit


@pytest.fixture
def refusal(command, tmp_path):
    def run(*words):
        with (tmp_path / "said").open("w+") as said:
            quiet = dict.fromkeys(["stdin", "stdout"], subprocess.DEVNULL)
            program = subprocess.Popen([*command, *map(str, words)], stderr=said, **quiet)
            resource.prlimit(program.pid, resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
            _, status, usage = os.wait4(program.pid, 0)
            program.returncode = os.waitstatus_to_exitcode(status)
            said.seek(0)
            message = said.read()
        assert program.returncode in (1, 2) and message.count("\n") == 1, message
        # A child starts with its parent's peak.
        inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert usage.ru_maxrss <= max(inherited, MEMORY // KIB)
        return message

    return run


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS / "llama" / "hf", tmp_path / "model")


def edit(path, change):
    value = json.loads(path.read_text())
    change(value.get("text_config", value))
    path.write_text(json.dumps(value))


@pytest.mark.parametrize(
    ("model", "setting", "limit"),
    [
        ("llama", "num_hidden_layers", 256),
        ("llama", "num_attention_heads", 256),
        ("llama", "head_dim", 512),
        ("llama", "hidden_size", 32_768),
        ("llama", "intermediate_size", 262_144),
        ("llama", "vocab_size", 4_194_304),
        ("llama", "max_position_embeddings", 134_217_728),
        ("qwen3_moe", "num_experts", 4_096),
        ("qwen3_moe", "num_experts_per_tok", 64),
        ("qwen3_5", "linear_conv_kernel_dim", 8),
        ("qwen4_exp", "ngram_size", 8),
        ("qwen4_exp", "indexer_compress_ratio", 8),
        ("qwen4_exp", "hc_count", 16),
        ("qwen4_exp", "indexer_budget", 65_536),
        ("gemma4", "sliding_window", 1_048_576),
        ("gemma4", "hidden_size_per_layer_input", 4_096),
    ],
)
def test_geometry(refusal, tmp_path, model, setting, limit):
    copy = shutil.copytree(MODELS / model / "hf", tmp_path / "model")
    changes = {"num_experts": 100} if setting == "num_experts_per_tok" else {}
    changes[setting] = documented(limit) + 1
    edit(copy / "config.json", lambda config: config.update(changes))
    message = refusal("inspect", copy)
    assert setting in message and f"to {limit}" in message


@pytest.mark.parametrize(
    ("limit", "text", "cause"),
    [
        (64 * MIB, lambda n: "{}".ljust(n), "limit is 64M"),
        (4_194_304, lambda n: "[" + "0," * (n - 1) + "0]", "4194304 values"),
        (2_048, lambda n: "[" * n + "]" * n, "depth"),
    ],
)
def test_json_files(refusal, folder, limit, text, cause):
    (folder / "config.json").write_text(text(documented(limit) + 1))
    assert cause in refusal("inspect", folder)


def gguf(tensors, keys, rest=b""):
    return (b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest).ljust(256, b"\0")


def tensor_named(length):
    return struct.pack("<Q", length) + b"n" * length + struct.pack("<IQIQ", 1, 1, 0, 0) + bytes(64)


@pytest.mark.parametrize(
    ("limit", "content", "cause"),
    [
        (1_048_576, lambda n: gguf(n, 0), "1048576 tensors"),
        (65_536, lambda n: gguf(0, n), "65536 keys"),
        (255, lambda n: gguf(1, 0, tensor_named(n)), "255 bytes"),
        (64 * MIB, lambda n: gguf(0, 1, struct.pack("<Q", n - 32)), "limit"),
    ],
)
def test_gguf_headers(refusal, tmp_path, limit, content, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(content(documented(limit) + 1))
    os.truncate(path, 65 * MIB)
    assert cause in refusal("inspect", path)


def test_safetensors_headers_and_shards(refusal, folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(struct.pack("<Q", 64 * MIB + 1) + b"{")
    os.truncate(weights, 65 * MIB)
    assert "64M" in refusal("inspect", folder)
    weights.write_bytes(struct.pack("<Q", 8) + b"{}".ljust(8))
    names = {f"t{i}": f"{i}.safetensors" for i in range(documented(4_096) + 1)}
    for name in names.values():
        os.link(weights, folder / name)
    weights.unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert "4096 shards" in refusal("inspect", folder)


def splits(*patterns):
    steps = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated"} for p in patterns]
    steps.append({"type": "ByteLevel", "use_regex": False, "add_prefix_space": False})
    return lambda t: t.update(pre_tokenizer={"type": "Sequence", "pretokenizers": steps})


def word(text, gap):
    def add(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab[text] = len(vocab) + len(tokenizer["added_tokens"]) + gap

    return add


@pytest.mark.parametrize(
    ("limit", "change", "cause"),
    [
        (4_096, lambda n: word("a" * n, 0), "4096 bytes"),
        (65_536, lambda n: word("far", n), "id"),
        (16, lambda n: splits(*"a" * n), "16 patterns"),
        (65_536, lambda n: splits("a" * n), "65536 bytes"),
    ],
)
def test_tokenizers(refusal, folder, limit, change, cause):
    edit(folder / "tokenizer.json", change(documented(limit) + 1))
    assert cause in refusal("tokenize", folder, "-p", "a")


def millions_of_steps(count):
    loops = f"{{% for i in thousand[:{count}] %}}" + "{% for j in thousand %}" * 2
    return "{% set thousand = [0] * 1000 %}" + loops + "{% endfor %}" * 3


def locals_in_a_loop(count):
    sets = "".join(f"{{% set v{i} = 0 %}}" for i in range(count))
    return "{% for i in [0] %}" + sets + "{% endfor %}"


@pytest.mark.parametrize(
    ("limit", "source", "cause"),
    [
        (MIB, lambda n: "a" * n, "longer than 1M"),
        (512, lambda n: "{{ " + "(" * n + "0" + ")" * n + " }}", "deep"),
        (4_096, locals_in_a_loop, "4096 local"),
        (32, lambda n: "{{ range(" + "0," * n + ") }}", "32 arguments"),
        (100_000, lambda n: f"{{{{ range({n}) }}}}", "100000 items"),
        (32 * MIB, lambda n: f"{{{{ 'a' * {n + MIB} }}}}", "memory"),
        (67, millions_of_steps, "steps"),
    ],
)
def test_templates(refusal, folder, limit, source, cause):
    (folder / "chat_template.jinja").write_text(source(documented(limit) + 1))
    assert cause in refusal("tokenize", folder, "--chat", "-p", "a")


@pytest.mark.parametrize(
    ("verb", "flag", "limit"),
    [
        ("inspect", "--ctx", 16_777_216),
        ("inspect", "--batch", 32_768),
        ("inspect", "--threads", 1_024),
        ("inspect", "--draft-max", 15),
        ("inspect", "--route-bias", 100),
        ("run -p a", "--penalty-window", 4_194_304),
        ("bench", "--parallel", 1_024),
        ("bench", "--reps", 10_000),
        ("serve --port 0", "--parallel", 64),
        ("serve --port 0", "--queue", 256),
        ("serve --port 0", "--max-body", 256 * MIB),
    ],
)
def test_flags(refusal, verb, flag, limit):
    message = refusal(*verb.split(), LLAMA, flag, documented(limit) + 1)
    assert str(limit) in message or f"{limit // MIB}M" in message


def test_a_long_text(refusal, tmp_path):
    (tmp_path / "text").write_text("a" * (documented(16 * MIB) + 1))
    assert "16 MiB" in refusal("tokenize", LLAMA, "-f", tmp_path / "text")


def nested(depth, wrap, inmost):
    return wrap(nested(depth - 1, wrap, inmost)) if depth else inmost


def form(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tools(*names):
    return {"tools": [tool(name, record()) for name in names], "tool_choice": "none"}


@pytest.fixture(scope="module")
def roomy(serve, scripted_model):
    with serve(scripted_model, "--queue", 100) as running:
        yield running


@pytest.mark.parametrize(
    ("limit", "fields", "cause"),
    [
        (64, lambda n: {"a": nested(n - 1, lambda inner: [inner], 0)}, "64 levels"),
        (64, lambda n: {"n": n}, "64"),
        (4_096, lambda n: {"logit_bias": dict.fromkeys(range(n), 0)}, "4096"),
        (1_024, lambda n: tools(*map(str, range(n))), "1024 tools"),
        (256, lambda n: tools("a" * n), "256 bytes"),
        (20, lambda n: {"top_logprobs": n}, "20"),
        (64, lambda n: {"stop": ["a"] * n}, "64"),
        (1_024, lambda n: {"stop": "a" * n}, "1024"),
        (MIB, lambda n: form({"title": "x" * (n - 12)}), "1M"),
        (1_000, lambda n: form({"enum": list(range(n))}), "1000"),
        (64, lambda n: form({"oneOf": [{"const": i} for i in range(n)]}), "oneOf"),
    ],
)
def test_requests(roomy, limit, fields, cause):
    body = {"messages": [user()], "max_tokens": 1}
    answer = roomy.ask("/v1/chat/completions", body | fields(documented(limit) + 1), 400)
    assert cause in answer["error"]["message"]


def test_headers_and_containers(roomy):
    path, body = next(iter(BODIES.items()))
    assert roomy.send("/health", A="a" * (documented(32 * KIB) - 200)).status == 200
    assert roomy.send("/health", A="a" * 32 * KIB).status in (400, 413, 431)
    for count, status in (4_096, 200), (4_096 * 4 // 3 + 50, 400):  # each takes four bytes
        roomy.ask(path, body | {"a": [[]] * count}, status)


def test_the_depth_of_a_call(dialects):
    def calls(depth):
        arguments = json.dumps(nested(depth, lambda inner: {"a": inner}, 0))
        text = f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'
        return dialects["json"].follow(text, tools=[tool("f", {})]).calls

    assert calls(documented(64)) and not calls(65)
