"""Pictures and sound through the front ends: run, eval, chat and the HTTP APIs.

The weights are random, so a reply says nothing; but it must be the same reply by every way in.
"""

import base64
import json
import shutil
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
from media_files import clip, picture, recorded, saved
from serving import user

pytest_plugins = ["serving"]

FIXTURES = Path(__file__).parent / "fixtures"
TOWERS = FIXTURES / "towers"
MODEL = TOWERS / "small/hf"
WIDE, TALL, CLIP = (TOWERS / name for name in ("wide.png", "tall.png", "clip.wav"))
SMALL = [
    "--image-tokens",
    70,
    "--threads",
    1,
    "--temp",
    0,
    "--presence-penalty",
    99,
]  # no token twice
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def run(headrace):
    def report(*args, model=MODEL):
        return json.loads(headrace("run", model, "--json", "-n", 24, *SMALL, *args).stdout)

    return report


@pytest.fixture(scope="module")
def expected(run):
    """What every other front end must make of a picture, a clip and a question."""
    return run("--image", WIDE, "--audio", CLIP, "-p", "What?")


@pytest.fixture(scope="module")
def server(serve):
    with serve(MODEL, *SMALL, "--parallel", 2, "--max-body", "64K", "--max-media", "1M") as running:
        yield running


def damaged():
    """A picture whose fault only decoding finds."""
    data = WIDE.read_bytes()
    return data[:2000] + bytes(100) + data[2100:]


# ---- run and eval ----


def test_the_reply_follows_each_file_and_their_order(run, expected, tmp_path):
    assert expected["media_encoded"] == 2
    misnamed = shutil.copy(WIDE, tmp_path / "photo.mp3")
    same = run("--image", misnamed, "--audio", CLIP, "-p", "What?")
    assert same["tokens"] == expected["tokens"]
    for others in ["--image", TALL, "--audio", CLIP], ["--audio", CLIP, "--image", WIDE]:
        assert run(*others, "-p", "What?")["tokens"] != expected["tokens"]


def test_the_budget_sets_a_picture_s_tokens(run):
    plain = run("-p", "a", "--raw")["prefill_tokens"]
    for budget, tokens in (70, 63), (140, 130):
        found = run("-p", "a", "--raw", "--image", WIDE, "--image-tokens", budget)
        assert found["prefill_tokens"] == plain + tokens + 2


def test_a_clip_needs_no_text_and_all_of_it_is_used(run, tmp_path):
    (tmp_path / "long.flac").write_bytes(recorded(clip(8000 * 31), 8000, "FLAC"))
    short, long = (run("--audio", path) for path in (CLIP, tmp_path / "long.flac"))
    assert long["media_encoded"] == 2
    assert long["prefill_tokens"] - short["prefill_tokens"] == 750 + 25 + 2 - 42


def test_text_that_spells_a_placeholder_stays_text(run):
    for flags in [], ["--raw"]:
        short, long = (run("--image", WIDE, "-p", text, *flags) for text in ("a", "<|image|>"))
        assert short["media_encoded"] == long["media_encoded"] == 1
        assert long["prefill_tokens"] > short["prefill_tokens"]


@pytest.mark.parametrize("model", ["small", "routed"])
def test_eval_has_the_same_logits_wherever_prefill_ends(headrace, tmp_path, model):
    (tmp_path / "ids").write_text("5 6 272 7 8")
    found = []
    for prefill in 0, 30, 999:
        flags = "--tokens", tmp_path / "ids", "--prefill", prefill, "--logits-out", tmp_path / "out"
        headrace("eval", TOWERS / model / "hf", "--image", WIDE, *SMALL[:4], *flags)
        found.append(np.load(tmp_path / "out"))
    assert all(np.array_equal(found[0], logits) for logits in found) and len(found[0]) > 60


def test_eval_compares_a_gguf_and_its_mmproj_with_the_folder(headrace, tmp_path):
    model = shutil.copy(TOWERS / "small/model.gguf", tmp_path)
    words = "eval", model, "-f", "-", "--image", WIDE, "--audio", CLIP, *SMALL[:4], "--json"
    assert "put its mmproj file beside it" in headrace(*words, stdin="Hi", status=1).stderr
    flags = "--mmproj", TOWERS / "small/mmproj.gguf", "--reference", MODEL
    report = json.loads(headrace(*words, *flags, stdin="Hi").stdout)
    assert report["ids"] > 100 and report["kl_mean"] < 1e-4


@pytest.mark.parametrize(
    ("model", "flags", "status", "words"),
    [
        (FIXTURES / "models/llama/hf", ["--image", WIDE], 1, "wide.png: the model cannot take"),
        (TOWERS / "routed/hf", ["--audio", CLIP], 1, "cannot take sound"),
        (MODEL, ["--image", CLIP], 2, "this is sound (WAV), not a picture"),
        (MODEL, ["--image", "absent.png"], 1, "cannot open absent.png"),
        (MODEL, ["--image", TOWERS], 1, "Is a directory"),
        (MODEL, ["--image", "/dev/zero"], 1, "raise --max-media"),
        (MODEL, ["--image-tokens", 100], 2, "70, 140, 280, 560 or 1120"),
        (MODEL, ["--image", WIDE] * 101, 2, "at most 100"),
        (MODEL, ["--image", WIDE] * 9, 1, "the context holds 2048"),
    ],
)
def test_run_says_what_is_wrong(headrace, model, flags, status, words):
    assert words in headrace("run", model, "-p", "a", *flags, status=status).stderr


def test_run_refuses_a_damaged_or_huge_file(headrace, tmp_path):
    path = tmp_path / "bad.png"
    path.write_bytes(damaged())
    words = "run", MODEL, "-p", "a", "--image", path
    assert f"{path}: the PNG file is corrupt" in headrace(*words, status=1).stderr
    with path.open("ab") as file:
        file.truncate(1 << 30)
    assert "over the limit of 128 MiB" in headrace(*words, status=1).stderr


def test_a_template_that_drops_a_picture_is_an_error(headrace, tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "hf")
    (model / "chat_template.jinja").write_text("{{ messages[0].content[-1].text }}")
    assert "placeholder" in headrace("run", model, "-p", "a", "--image", WIDE, status=None).stderr


# ---- chat ----


def chat(headrace, lines, *flags, status=0):
    words = "chat", MODEL, "--json", "-n", 24, *SMALL, *flags
    done = headrace(*words, stdin="\n".join(lines), status=status)
    return done.stderr if status else json.loads(done.stdout)


def test_a_chat_encodes_each_file_once_and_can_be_saved(headrace, expected, tmp_path):
    lines = [f"/audio {CLIP}", "What?", f"/save {tmp_path}/chat", "And?"]
    first = chat(headrace, lines, "--image", WIDE)
    assert first["turns"][0]["text"] == expected["text"] and first["media_encoded"] == 2
    assert first["turns"][1]["cached_tokens"] >= expected["prefill_tokens"] - len("model\n")
    for encoded in 0, 2:
        again = chat(headrace, [f"/load {tmp_path}/chat", "And?"])
        assert again["turns"][0]["text"] == first["turns"][1]["text"]
        assert again["media_encoded"] == encoded
        (tmp_path / "chat.hrstate").unlink(missing_ok=True)


def test_undo_and_clear_take_files_back(headrace, expected):
    detour = [f"/image {TALL}", "/send", f"/audio {CLIP}", "/undo", "/undo"]
    again = [f"/image {TALL}", "Hm", f"/image {TALL}", "/clear"]
    asked = [f"/image {WIDE}", f"/audio {CLIP}", "What?"]
    turns = chat(headrace, detour + asked + again + asked)["turns"]
    assert turns[1]["text"] == turns[3]["text"] == expected["text"]


def test_a_chat_names_a_file_that_is_gone_or_has_no_room(headrace, tmp_path):
    moved = Path(shutil.copy(WIDE, tmp_path))
    chat(headrace, [f"/image {moved}", "/send", f"/save {tmp_path}/chat"])
    moved.unlink()
    assert f"cannot open {moved}" in chat(headrace, [f"/load {tmp_path}/chat"], status=1)
    lines = [f"/image {WIDE}"] * 2
    assert "raise --max-media" in chat(headrace, lines, "--max-media", "10K", status=1)


# ---- The server ----


def encoded(file):
    return base64.b64encode(file if isinstance(file, bytes) else file.read_bytes()).decode()


def image_part(file, **more):
    url = file if isinstance(file, str) else f"data:image/png;base64,{encoded(file)}"
    return {"type": "image_url", "image_url": {"url": url, **more}}


def image_block(file):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(file)}
    return {"type": "image", "source": source}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def body(*parts):
    return {"messages": [user(list(parts))], "max_tokens": 24}


def towers_run(server):
    lines = server.send("/metrics").body.decode().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("headrace_media_encoded"))


AUDIO_PART = {"type": "input_audio", "input_audio": {"data": encoded(CLIP), "format": "wav"}}


def test_every_api_gives_the_same_reply(server, expected):
    client, question = server.client(openai), [AUDIO_PART, text("Wh"), text("at?")]
    reply = client.chat.completions.create(model="m", **body(image_part(WIDE), *question))
    assert reply.choices[0].message.content == expected["text"]
    assert reply.usage.prompt_tokens == expected["prefill_tokens"]

    shown = {"type": "input_image", "image_url": image_part(WIDE)["image_url"]["url"]}
    asked = [user([shown, AUDIO_PART, text("What?", "input_text")])]
    reply = client.responses.create(model="m", input=asked, max_output_tokens=24)
    assert reply.output_text == expected["text"]

    messages, asked = server.client(anthropic).messages, body(image_block(WIDE), *question)
    assert messages.create(model="m", **asked).content[0].text == expected["text"]
    counted = messages.count_tokens(model="m", messages=asked["messages"])
    assert counted.input_tokens == expected["prefill_tokens"]


def test_base64_may_be_wrapped_unpadded_or_url_safe(server):
    data = saved(picture(40, 30)) + b"."
    wanted = server.ask("/tokenize", body(image_part(data)))
    for spelled in base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"="):
        url = f"DATA:;charset=x;Base64,{spelled.decode()}"
        assert server.ask("/tokenize", body(image_part(url))) == wanted
    assert server.ask("/tokenize", body(image_part(data, detail="original")))["count"] > 1000


def test_a_second_question_encodes_nothing_and_another_picture_is_no_hit(server):
    first, other = (saved(picture(60, 40, seed)) for seed in (1, 2))
    before = towers_run(server)
    usages = [
        server.ask(CHAT, body(text("Look:"), image_part(file), text(question)) | {"n": 2})["usage"]
        for file, question in [(first, "Who?"), (first, "Where?"), (other, "Where?")]
    ]
    assert towers_run(server) == before + 2
    assert usages[2]["prompt_tokens_details"]["cached_tokens"] < 20


def test_media_of_tools_and_the_system_reach_the_model(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": [text("Hear:"), AUDIO_PART]},
        user("Look."),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [text("seen"), image_part(TALL)]},
    ]
    tokens = server.ask("/tokenize", {"messages": messages})["tokens"]
    shown = server.ask("/detokenize", {"tokens": [token for token in tokens if token >= 0]})
    assert "Hear:<turn|>\n<|turn>user\n<|audio><audio|>Look." in shown["content"]
    assert "seen<turn|>\n<|turn>user\n<|image><image|><turn|>" in shown["content"]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([image_part("data:image/png;base64,@@@@")], "attachment 1: the data is not base64"),
        ([image_part("data:image/png,abc")], "data:TYPE;base64,DATA"),
        ([image_part(b"")], "the file is empty"),
        ([AUDIO_PART, image_part(WIDE.read_bytes()[:999])], "attachment 2: the PNG file is cut"),
        ([image_part(damaged())], "attachment 1: the PNG file is corrupt"),
        ([image_part(CLIP)], "this is sound"),
        ([image_part(b"\0\0\0\x18ftypheic")], "HEIC is not supported"),
        ([image_part(b"a")] * 101, "at most 100"),
        ([image_part(TALL)] * 40, "maximum context length"),
    ],
)
def test_bad_media_are_refused(server, parts, words):
    assert words in server.ask(CHAT, body(*parts), 400)["error"]["message"]


def test_the_server_fetches_nothing(server):
    for url in f"{server.url}/icon.svg", WIDE.as_uri():
        assert "fetches nothing" in server.ask(CHAT, body(image_part(url)), 400)["error"]["message"]


def test_a_damaged_picture_spoils_no_other_reply(server):
    long = body(text("Go on.")) | {"max_tokens": 250, "ignore_eos": True}
    running = server.begin(CHAT, long | {"stream": True}).getresponse()
    server.ask(CHAT, body(image_part(damaged())), 400)
    assert b'"finish_reason":"length"' in running.read()


def test_the_room_for_media_is_for_them_alone(server):
    large = saved(picture(300, 300))
    assert len(large) > 64 << 10
    server.ask(CHAT, body(image_part(large)))
    for path, request in [
        (CHAT, body(text(encoded(large)))),
        (CHAT, body(text("a " * 40_000))),
        ("/tokenize", {"content": encoded(large)}),
        ("/v1/completions", {"prompt": encoded(large)}),
        (CHAT, body(*[image_part(large)] * 5)),
    ]:
        assert "raise --max-body" in server.ask(path, request, 413)["error"]["message"]
