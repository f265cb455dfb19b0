"""`pull` and hf: names, against a mock hub and its file server on 127.0.0.1."""

import fcntl
import hashlib
import json
import os
import random
import resource
import signal
import subprocess
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

MODELS = Path(__file__).parent / "fixtures" / "models"
REPO = "org/tiny"
WEIGHTS = random.Random(1).randbytes(300_000)
HALF = len(WEIGHTS) // 2
INDEX = "model.safetensors.index.json"
SETTINGS = {"config.json": b"{}", "tokenizer.json": b"[1]", "chat_template.jinja": b""}
PAGE = 3

Request = namedtuple("Request", "server method path headers")


def is_large(name):
    return name.endswith((".gguf", ".safetensors"))


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def hash_of(name, content):
    return hashlib.sha256(content).hexdigest() if is_large(name) else git_hash(content)


def index_of(*shards):
    return json.dumps({"weight_map": {f"w{i}": name for i, name in enumerate(shards)}}).encode()


class Handler(BaseHTTPRequestHandler):
    """Like the real hub: large files redirect to another server, and small ones within it."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        hub.requests.append(Request(self.server, self.command, self.path, self.headers))
        route, _, rest = url.path[1:].replace(f"{REPO}/", "").partition("/")
        if hub.faults.get(route):
            return hub.faults[route].pop(0)(self)
        if route == "api":
            return self.serve_listing(rest.split("/"), parse_qs(url.query))
        if route == "resolve":
            return self.serve_resolve(*map(unquote, rest.split("/", 1)))
        if route in ("large", "small"):
            return self.serve_content(unquote(rest))
        return self.reply(404)

    do_HEAD = do_GET

    def serve_listing(self, route, query):
        hub = self.server.hub
        if route[1] not in hub.routes:
            return self.reply(404, b"no such route")
        if unquote(route[2]) not in (hub.revision, hub.commit):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if route[1] == "revision":
            return self.reply(200, json.dumps({"sha": hub.commit}).encode())
        first = int(query.get("cursor", [0])[0])
        page = [hub.entry(name) for name in sorted(hub.files)[first : first + PAGE]]
        link = f'<{hub.url}{urlsplit(self.path).path}?cursor={first + PAGE}>; rel="next"'
        more = first + PAGE < len(hub.files)
        return self.reply(200, json.dumps(page).encode(), {"Link": link} if more else {})

    def serve_resolve(self, revision, name):
        hub = self.server.hub
        if revision not in (hub.revision, hub.commit) or name not in hub.files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if not is_large(name):
            return self.reply(307, headers={"Location": f"/small/{quote(name)}"})
        headers = {
            "Location": f"{hub.file_url}/large/{quote(name)}",
            "X-Repo-Commit": hub.commit,
            "X-Linked-Etag": f'"{hub.hash(name)}"',
            "X-Linked-Size": hub.size(name),
        }
        return self.reply(302, headers=headers)

    def serve_content(self, name, sent=None):
        hub = self.server.hub
        content = hub.files[name]
        headers = {"ETag": f'W/"{hub.hash(name)}"', "X-Repo-Commit": hub.commit}
        if "Range" not in self.headers:
            return self.reply(200, content, headers, sent)
        first = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        return self.reply(206, content[first:], headers, sent)


class Hub:
    def __init__(self, headrace, home):
        self.headrace, self.home = headrace, home
        self.folder = home / "hub" / "models--org--tiny"
        self.files = {"model.gguf": WEIGHTS}
        self.revision, self.commit = "main", "a1" * 20
        self.routes = {"revision", "tree"}
        self.claimed_hash = self.claimed_size = None
        self.faults, self.requests = {}, []
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.file_url = (f"http://127.0.0.1:{s.server_port}" for s in self.servers)
        self.env = {name: None for name in os.environ if name.startswith("HF_")}
        self.env |= {"HF_ENDPOINT": self.url, "HF_HOME": home, "no_proxy": "*"}
        for server in self.servers:
            server.hub = self
            server.handle_error = lambda *_: None  # the client may hang up
            threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()

    def hash(self, name):
        return self.claimed_hash or hash_of(name, self.files[name])

    def size(self, name):
        return self.claimed_size or len(self.files[name])

    def entry(self, name):
        entry = {"type": "file", "path": name, "size": self.size(name), "oid": self.hash(name)}
        large = {"oid": git_hash(b"pointer"), "lfs": {"oid": entry["oid"], "size": entry["size"]}}
        return entry | large if is_large(name) else entry

    def pull(self, *args, name=REPO, status=0, **env):
        return self.headrace("pull", name, *args, status=status, env=self.env | env)

    def start_pull(self, command, **options):
        env = {k: str(v) for k, v in (os.environ | self.env).items() if v is not None}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*command, "pull", REPO], env=env, **pipes | options)

    @property
    def snapshot(self):
        return self.folder / "snapshots" / self.commit

    @property
    def part(self):
        return self.folder / "blobs" / f"{hash_of('model.gguf', WEIGHTS)}.incomplete"

    def leave_part(self, content):
        self.part.parent.mkdir(parents=True)
        self.part.write_bytes(content)

    def cached(self):
        files = (path for path in self.snapshot.rglob("*") if path.is_file())
        return {str(path.relative_to(self.snapshot)): path.read_bytes() for path in files}

    def ranges(self):
        return [r.headers["Range"] for r in self.requests if r.path.startswith("/large")]


@pytest.fixture
def hub(headrace, tmp_path):
    hub = Hub(headrace, tmp_path / "home")
    yield hub
    for server in hub.servers:
        server.shutdown()
        server.server_close()


def answer(status, body=b"", **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda handler: handler.reply(status, body, named)


def cut_after(count):
    return lambda handler: handler.serve_content("model.gguf", count)


# ---- What is fetched, and where it goes


@pytest.mark.parametrize("routes", [{"revision", "tree"}, {"revision"}, set()])
def test_folder_gets_the_needed_files_in_the_shared_layout(hub, routes):
    shards = {"layers-0.safetensors": WEIGHTS, "odd name#1.safetensors": WEIGHTS[:9]}
    needed = SETTINGS | shards | {INDEX: index_of(*shards)}
    spare = ["README.md", "pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors"]
    hub.files, hub.routes = needed | dict.fromkeys(spare, b"spare"), routes
    done = hub.pull()
    assert (done.stdout, done.stderr) == (f"{hub.snapshot}\n", "")
    assert hub.cached() == needed
    assert (hub.folder / "refs" / "main").read_text() == hub.commit
    for name, content in needed.items():
        assert (hub.snapshot / name).readlink() == Path("../../blobs", hash_of(name, content))
    assert len(list((hub.folder / "blobs").iterdir())) == len(needed)


def test_stale_index_gives_way_to_the_shards_that_exist(hub):
    shards = {f"model-0000{i}-of-00002.safetensors": bytes([i]) for i in (1, 2)}
    hub.files = SETTINGS | shards | {INDEX: index_of("model-00001-of-00009.safetensors")}
    hub.pull()
    assert hub.cached() == hub.files
    assert hub.pull(HF_HUB_OFFLINE=1).stdout == f"{hub.snapshot}\n"


SPLIT = [f"Q8_0/m-Q8_0-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
QUANTS = ["m-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "m-BF16.gguf", "m.F16.gguf", "mmproj-F16.gguf", *SPLIT]


@pytest.mark.parametrize("name", ["m-Q4_K_M.gguf", "Q4_K_M/m-Q4_K_M.gguf"])
def test_gemma_comes_with_one_mmproj(hub, name):
    with (MODELS.parent / "towers/small/model.gguf").open("rb") as model:
        hub.files = {name: model.read(5000), "other/mmproj-F16.gguf": b"?"}
    hub.files |= {f"mmproj-m-{kind}.gguf": kind.encode() for kind in ("BF16", "f16", "F32")}
    hub.pull("--mmproj", "off")
    assert set(hub.cached()) == {name}
    assert hub.pull().stdout == f"{hub.snapshot / name}\n"
    assert set(hub.cached()) == {name, "mmproj-m-f16.gguf"}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("F16", ["m.F16.gguf"]),
        ("Q8_0", SPLIT),
        (SPLIT[1], SPLIT),
    ],
)
def test_file_or_type_picks_one_model_with_its_shards(hub, choice, expected):
    hub.files = {name: name.encode() for name in QUANTS}
    path = Path(json.loads(hub.pull("--json", name=f"{REPO}:{choice}").stdout)["path"])
    assert hub.cached() == {name: name.encode() for name in expected}
    assert str(path.relative_to(hub.snapshot)) in expected


@pytest.mark.parametrize(("name", "status"), [(REPO, 2), (f"{REPO}:Q3_K", 1)])
def test_choices_are_listed(hub, name, status):
    hub.files = dict.fromkeys(QUANTS, b"x")
    listed = hub.pull(name=name, status=status).stderr.splitlines()[:-1]
    assert {line.split(":")[-1] for line in listed} == {*QUANTS[:4], SPLIT[0]}
    assert not hub.home.exists()


def test_mirror_without_listing_needs_the_files_name(hub):
    hub.files, hub.routes = dict.fromkeys(SPLIT, b"x"), set()
    assert "whole name" in hub.pull(name=f"{REPO}:Q8_0", status=1).stderr
    assert "no file absent.gguf" in hub.pull(name=f"{REPO}:absent.gguf", status=1).stderr
    hub.pull(name=f"{REPO}:{SPLIT[0]}")
    assert hub.cached() == hub.files


def test_missing_shard_is_named(hub):
    hub.files = dict.fromkeys(SPLIT[:2], b"x")
    assert SPLIT[2] in hub.pull(status=1).stderr


def test_revision_with_slashes(hub):
    hub.revision = "refs/pr/7"
    assert "no revision main" in hub.pull(status=1).stderr
    hub.pull("--revision", hub.revision)
    assert (hub.folder / "refs" / hub.revision).read_text() == hub.commit


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_cache_location(hub, tmp_path, variable, below):
    env = {"HF_HOME": None, "XDG_CACHE_HOME": None, "HOME": tmp_path / "x", variable: tmp_path}
    assert hub.pull(**env).stdout.startswith(str(tmp_path / below / "models--org--tiny"))


# ---- Using the cache


def test_new_commit_reuses_blobs_and_a_broken_update_keeps_the_old_one(hub):
    old = hub.pull().stdout
    hub.commit, hub.files, hub.claimed_hash = "b2" * 20, {"model.gguf": b"new"}, "0" * 64
    hub.pull(status=1)
    assert hub.pull(HF_HUB_OFFLINE="true").stdout == old
    hub.files, hub.claimed_hash, hub.requests = {"model.gguf": WEIGHTS}, None, []
    assert hub.pull().stdout == f"{hub.snapshot}/model.gguf\n"
    assert hub.ranges() == []


@pytest.mark.parametrize("damage", [Path.unlink, lambda blob: blob.write_bytes(b"cut")])
def test_deleted_or_cut_blob_is_fetched_again(hub, damage):
    hub.pull()
    damage((hub.snapshot / "model.gguf").resolve())
    hub.pull()
    assert hub.cached() == hub.files


def test_hf_name_pulls_only_what_the_cache_lacks(hub, headrace):
    source = MODELS / "llama" / "hf"
    hub.files = {path.name: path.read_bytes() for path in source.iterdir()}
    flags = ["-p", "the rain", "-n", 5, "--temp", 0]
    expected = headrace("run", source, *flags).stdout
    assert headrace("run", f"hf:{REPO}", *flags, env=hub.env).stdout == expected
    hub.requests.clear()
    assert headrace("run", f"hf:{REPO}", *flags, env=hub.env).stdout == expected
    assert hub.requests == []
    (hub.snapshot / "model.safetensors").unlink()
    assert headrace("run", f"hf:{REPO}", *flags, env=hub.env).stdout == expected


def test_offline_asks_nobody(hub):
    assert "HF_HUB_OFFLINE" in hub.pull(status=1, HF_HUB_OFFLINE=1).stderr
    assert hub.requests == []


def test_waits_for_the_lock_of_another_download(hub, command):
    lock = hub.home / "hub/.locks/models--org--tiny" / f"{hub.hash('model.gguf')}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = hub.start_pull(command)
        assert "waiting" in process.stderr.readline()
        hub.part.with_suffix("").write_bytes(WEIGHTS)
    process.communicate()
    assert (process.returncode, hub.ranges(), hub.cached()) == (0, [], hub.files)


# ---- Faults


def test_cut_downloads_resume_for_as_long_as_they_advance(hub):
    hub.faults["large"] = [cut_after(1000)] * 5
    hub.pull()
    assert hub.cached() == hub.files
    assert hub.ranges() == [None, *(f"bytes={i}000-" for i in range(1, 6))]


@pytest.mark.parametrize(
    ("part", "faults", "ranges"),
    [
        pytest.param(WEIGHTS[:HALF], [], [f"bytes={HALF}-"], id="half"),
        pytest.param(WEIGHTS, [], [], id="whole"),
        pytest.param(WEIGHTS + b"x", [], [None], id="too long"),
        pytest.param(b"wrong", [], ["bytes=5-", None], id="corrupt"),
        pytest.param(WEIGHTS[:5], [answer(200, WEIGHTS)], ["bytes=5-"], id="range ignored"),
        pytest.param(WEIGHTS[:5], [answer(416)], ["bytes=5-", None], id="range refused"),
        pytest.param(WEIGHTS[:5], [answer(403, b"old")], ["bytes=5-"] * 2, id="link expired"),
    ],
)
def test_part_from_an_earlier_run(hub, part, faults, ranges):
    hub.leave_part(part)
    hub.faults["large"] = list(faults)
    hub.pull()
    assert (hub.cached(), hub.ranges(), hub.part.exists()) == (hub.files, ranges, False)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (answer(200, WEIGHTS[::-1]), "does not match its hash"),
        (answer(200, WEIGHTS + b"x"), "longer"),
        (answer(206, WEIGHTS[1:], Content_Range="bytes 1-2/3"), "wrong part"),
    ],
)
def test_wrong_content_never_enters_the_cache(hub, fault, cause):
    hub.faults["large"] = [fault]
    assert cause in hub.pull(status=1).stderr
    assert list((hub.folder / "blobs").iterdir()) == []
    assert hub.cached() == {}


def test_small_files_are_checked_too(hub):
    hub.files, hub.claimed_hash = {"config.json": b"{}"}, git_hash(b"[]")
    assert "does not match" in hub.pull(name=f"{REPO}:config.json", status=1).stderr


@pytest.mark.parametrize("route", ["api", "resolve", "large"])
def test_passing_faults_are_retried(hub, route):
    hub.faults[route] = [answer(503, b"busy")]
    hub.pull()
    assert hub.cached() == hub.files


def test_rate_limit_is_waited_out(hub):
    hub.faults["api"] = [answer(429, RateLimit='"api";r=0;t=1')]
    assert "waiting 1 s" in hub.pull().stderr


def test_retries_end(hub):
    hub.faults["api"] = [answer(500)] * 9
    assert "HTTP 500" in hub.pull(status=1).stderr
    assert len(hub.requests) == 5


@pytest.mark.parametrize(
    ("route", "fault", "cause"),
    [
        ("api", answer(401, X_Error_Code="RepoNotFound"), "does not exist or is private"),
        ("api", answer(404, X_Error_Code="RepoNotFound"), "does not exist or is private"),
        ("api", answer(429, RateLimit='"api";r=0;t=9999'), "HTTP 429"),
        ("api", answer(200, b'{"sha": "../../up"}'), "no valid commit"),
        ("resolve", answer(401), "HF_TOKEN"),
        ("resolve", answer(403, X_Error_Code="GatedRepo"), "accept its terms"),
        ("resolve", answer(404), "no file model.gguf"),
        ("large", answer(302), "redirects"),
    ],
)
def test_refusals_give_one_line(hub, route, fault, cause):
    hub.faults[route] = [fault]
    done = hub.pull(status=1)
    assert cause in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_file_that_cannot_fit_is_refused_before_the_download(hub):
    hub.claimed_size = 2**60
    assert "free some space" in hub.pull(status=1).stderr
    assert hub.ranges() == []


def test_failed_write_keeps_the_part(hub, command):
    process = hub.start_pull(
        command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (HALF, HALF))
    )
    assert f"cannot write {hub.part}" in process.communicate()[1]
    assert (process.returncode, hub.part.read_bytes()) == (1, WEIGHTS[:HALF])


def test_ctrl_c_clears_the_bar_and_keeps_the_part(hub, command):
    def trickle(handler):
        handler.reply(200, WEIGHTS, sent=0)
        for byte in WEIGHTS:
            handler.wfile.write(bytes([byte]))
            time.sleep(0.02)

    hub.faults["large"] = [trickle]
    hub.env["TERM"] = "xterm"
    screen, terminal = os.openpty()
    # A suite that a script starts in the background inherits an ignored SIGINT.
    process = hub.start_pull(["env", "--default-signal=INT", *command], stderr=terminal)
    shown = b""
    while b"left" not in shown:
        shown += os.read(screen, 4096)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == -signal.SIGINT
    os.write(terminal, b"$")
    while not shown.endswith(b"$"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"model.gguf [" in shown
    assert shown.endswith(b"\r\x1b[K$")
    hub.pull()
    assert hub.ranges()[-1] is not None
    assert hub.cached() == hub.files


# ---- Trust


@pytest.mark.parametrize("from_file", [False, True])
def test_token_goes_to_the_hub_alone(hub, from_file):
    hub.files = SETTINGS | {"model.safetensors": WEIGHTS}
    hub.home.mkdir()
    (hub.home / "token").write_bytes(b"\xef\xbb\xbfhf_test\r\n" if from_file else b"other")
    hub.faults["api"] = [answer(307, Location=f"{hub.file_url}/api/models/{REPO}/revision/main")]
    hub.pull(HF_TOKEN=None if from_file else "hf_test")
    seen = {(hub.servers.index(r.server), r.headers["Authorization"]) for r in hub.requests}
    assert seen == {(0, "Bearer hf_test"), (1, None)}


def test_token_cannot_add_a_header(hub):
    assert "HF_TOKEN" in hub.pull(status=1, HF_TOKEN="a\r\nX-Other: b").stderr
    assert hub.requests == []


def test_redirect_to_a_local_file_is_refused(hub, tmp_path):
    (tmp_path / "local").write_bytes(WEIGHTS)
    hub.faults["large"] = [answer(302, Location=(tmp_path / "local").as_uri())]
    assert "not HTTP" in hub.pull(status=1).stderr


@pytest.mark.parametrize("routes", [{"revision", "tree"}, set()])
def test_hash_cannot_be_a_path(hub, routes):
    hub.routes, hub.claimed_hash = routes, "../" + "a" * 61
    assert "no valid hash" in hub.pull(name=f"{REPO}:model.gguf", status=1).stderr
    assert not hub.home.exists()


def test_names_cannot_leave_the_snapshot(hub):
    hub.files = {"../up.gguf": b"x", "a//b.gguf": b"x", "\x1b[2J.gguf": b"x"}
    assert "neither GGUF" in hub.pull(status=1).stderr
    hub.files, hub.routes = SETTINGS | {INDEX: index_of("../up"), "../up": b"x"}, set()
    assert "outside its folder" in hub.pull(status=1).stderr


@pytest.mark.parametrize("name", ["tiny", "a/b/c", "../b", "a--b/c", "a/b:", "a/b:../c", "a/b?c"])
def test_malformed_names_are_wrong_usage(hub, name):
    assert "ORG/REPO" in hub.pull(name=name, status=2).stderr
    assert hub.requests == []
