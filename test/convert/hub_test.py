"""Models by name, from a mock hub on loopback that keeps its weights on a second server."""

import concurrent.futures
import hashlib
import http.server
import json
import os
import threading

import huggingface_hub
import pytest

NAME = "someone/tiny"
COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_forthemock"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.command, self.path, self.headers["Authorization"]))
        status, headers, body = self.server.answer(self.path, self.headers["Authorization"])
        if self.server.takes_ranges and status == 200 and self.headers["Range"]:
            first, size = int(self.headers["Range"][6:-1]), int(headers.get("Content-Length", len(body)))
            self.server.firsts.append(first)
            headers = {"Content-Range": f"bytes {first}-{size - 1}/{size}", "Content-Length": size - first}
            status, body = 206, body[first:]
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class Server(http.server.HTTPServer):
    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.seen, self.url = answer, [], f"http://127.0.0.1:{self.server_port}"
        self.takes_ranges, self.firsts = False, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class Hub:
    def __init__(self, files):
        self.files = files
        self.gated = False
        self.status = None
        self.headers = {}
        self.stored = lambda body: (200, {}, body)
        self.front = Server(self.answer)
        self.store = Server(lambda path, _: self.stored(self.files[path[1:]]))

    def answer(self, path, authorization):
        file = path.rsplit("/", 1)[1]
        if self.status:
            return self.status, {}, b"busy"
        if path.startswith("/small/"):
            return 200, {"ETag": f'W/"{self.etag(file)}"'} | self.headers, self.files[file]
        known = path in (f"/{NAME}/resolve/{revision}/{file}" for revision in ("main", COMMIT))
        if not known or (self.gated and authorization != f"Bearer {TOKEN}"):
            return 401, {}, b"no"
        headers = {"X-Repo-Commit": COMMIT}
        if file not in self.files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b"no"
        headers |= {"X-Linked-ETag": f'"{self.etag(file)}"'} | self.headers
        if not file.endswith((".safetensors", ".gguf")):
            return 307, headers | {"Location": f"/small/{file}"}, b"moved"
        headers |= {"Location": f"{self.store.url}/{file}", "X-Linked-Size": len(self.files[file])}
        return 302, headers, b"moved"

    def etag(self, file):
        body = self.files[file]
        if file.endswith(".json"):
            return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
        return hashlib.sha256(body).hexdigest()


@pytest.fixture
def hub(trestle, source, monkeypatch):
    (trestle.folder / "text.txt").write_text("one two three " * 50)
    trestle.run("tokenize", "train", "text.txt", "--vocab-size", 264, "--output", "tokenizer.json")
    sizes = [
        "block.repeat=1",
        "tokens.out_dim=156",
        "tokens.input_shape=8",
        "tokens.in_dim=264",
        "head.unit=264",
    ]
    options = [part for each in sizes for part in ("--set", each)]
    trestle.run("convert", source / "Applications/Transformer/gpt2.ini", "tiny", *options)
    (trestle.folder / "tokenizer.json").rename(trestle.folder / "tiny/tokenizer.json")
    hub = Hub({path.name: path.read_bytes() for path in (trestle.folder / "tiny").iterdir()})
    for variable in list(os.environ):
        if variable.startswith("HF_") or variable.lower().endswith("_proxy"):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("HF_ENDPOINT", hub.front.url + "/")
    monkeypatch.setenv("HF_HOME", str(trestle.folder / "home"))
    yield hub
    for server in hub.front, hub.store:
        server.shutdown()
        server.server_close()


def generate(trestle, model=NAME, status=0):
    return trestle.run("generate", model, "--prompt", "one", "--max-tokens", 4, "--json", status=status)


def tokens(result):
    return json.loads(result.stdout)["tokens"]


def test_a_download_fills_the_standard_cache_and_is_made_once(trestle, hub):
    first = generate(trestle)
    assert first.stderr == f"downloading model.safetensors of {NAME}, 1 MiB\n"
    assert tokens(first) == tokens(generate(trestle, "tiny"))
    cache = trestle.folder / "home/hub"
    (model,) = huggingface_hub.scan_cache_dir(cache).repos
    assert (model.repo_id, model.refs["main"].commit_hash) == (NAME, COMMIT)
    cached = {file.file_name: file.blob_path for file in model.refs["main"].files}
    assert {name: path.read_bytes() for name, path in cached.items()} == hub.files
    assert cached["config.json"].name == hub.etag("config.json")

    hub.front.seen.clear()
    assert tokens(generate(trestle)) == tokens(first)
    assert hub.front.seen == []
    cached["model.safetensors"].unlink()
    assert tokens(generate(trestle)) == tokens(first)


def test_the_standard_clients_cache_is_read(trestle, hub, monkeypatch):
    for file in hub.files:
        huggingface_hub.hf_hub_download(
            NAME, file, cache_dir=trestle.folder / "other", endpoint=hub.front.url, token=False
        )
    hub.front.seen.clear()
    monkeypatch.setenv("HF_HUB_CACHE", "other")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert generate(trestle).stderr == ""
    assert "HF_HUB_OFFLINE is set" in generate(trestle, "someone/else", status=2).stderr
    assert hub.front.seen == []

    monkeypatch.delenv("HF_HUB_OFFLINE")
    hub.status = 503
    assert "status 503, so someone/tiny goes without any tokenizer_config.json" in generate(trestle).stderr
    assert len(hub.front.seen) == 1
    assert "status 503" in generate(trestle, "someone/else", status=1).stderr


@pytest.mark.parametrize("in_file", [False, True])
def test_the_token_goes_to_the_hub_alone(trestle, hub, monkeypatch, in_file):
    hub.gated = True
    assert "status 401; check the name" in generate(trestle, status=2).stderr
    assert not (trestle.folder / "home").exists()
    hub.front.seen.clear()
    if in_file:
        (trestle.folder / "home").mkdir()
        (trestle.folder / "home/token").write_text(TOKEN + "\n")
    else:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    generate(trestle)
    assert {authorization for *_, authorization in hub.front.seen} == {f"Bearer {TOKEN}"}
    assert hub.store.seen == [("GET", "/model.safetensors", None)]


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (lambda body: (200, {"Content-Length": len(body)}, body[:1000]), "libcurl's error 18"),
        (lambda body: (200, {}, body[:1000]), "only 1000 of its"),
        (lambda body: (200, {}, body + b"x"), "more came"),
        (lambda body: (200, {}, body[:-1] + b"x"), "does not have the hash"),
        (lambda body: (403, {}, b"expired"), "the status is 403"),
        (lambda body: (302, {"Location": "/model.safetensors"}, b""), "more than 10 times"),
    ],
)
def test_a_failed_download_does_not_enter_the_cache(trestle, hub, stored, words):
    good, hub.stored = hub.stored, stored
    message = generate(trestle, status=1).stderr
    assert "cannot download model.safetensors" in message and words in message
    blobs = {path.name for path in trestle.folder.glob("home/hub/*/blobs/*") if path.suffix != ".partial"}
    assert blobs == {hub.etag(file) for file in hub.files if file != "model.safetensors"}
    hub.stored = good
    generate(trestle)


def test_a_download_goes_on_where_it_broke_off(trestle, hub):
    hub.store.takes_ranges = True
    ends = iter([1000, 5000, 5000, 9000, None])
    hub.stored = lambda body: (200, {"Content-Length": len(body)}, body[: next(ends)])
    assert "the next run goes on" in generate(trestle, status=1).stderr
    assert tokens(generate(trestle)) == tokens(generate(trestle, "tiny"))
    assert hub.store.firsts == [1000, 5000, 5000, 9000]
    assert not list(trestle.folder.glob("home/hub/*/blobs/*.partial"))


def test_a_small_file_is_checked_too(trestle, hub):
    hub.headers = {"X-Linked-ETag": "0" * 40}
    assert (
        "config.json of someone/tiny: what came does not have the hash" in generate(trestle, status=1).stderr
    )


def test_runs_side_by_side_share_one_download(trestle, hub, monkeypatch):
    """They reach each link of the cache at nearly the same moment, so a race shows within the rounds."""
    for rounds in range(1, 31):
        monkeypatch.setenv("HF_HUB_CACHE", f"cache{rounds}")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            first, *others = map(tokens, pool.map(generate, [trestle] * 3))
        assert others == [first, first]
        assert len(hub.store.seen) == rounds


def test_a_name_can_end_in_a_gguf_file(trestle, hub):
    trestle.run("convert", "tiny", "own.gguf")
    hub.files["Tiny-F32.gguf"] = (trestle.folder / "own.gguf").read_bytes()
    assert tokens(generate(trestle, f"{NAME}/Tiny-F32.gguf")) == tokens(generate(trestle, "tiny"))
    assert "has no absent.gguf" in generate(trestle, f"{NAME}/absent.gguf", status=2).stderr


@pytest.mark.parametrize("header", ["X-Linked-ETag", "X-Repo-Commit"])
def test_a_header_cannot_name_a_path(trestle, hub, header):
    hub.headers = {header: "../../outside"}
    assert "no usable" in generate(trestle, status=1).stderr
    assert not (trestle.folder / "home").exists()


def test_nothing_is_fetched_in_vain(trestle, hub):
    for path in "tiny/absent.ini", "./absent", "a/b/c", "tiny/b/c.gguf", "a/b.gguf", "absent", "../absent":
        assert "cannot read" in generate(trestle, path, status=2).stderr
    assert hub.front.seen == []
    hub.files["config.json"] = b'{"model_type": "bert"}'
    assert 'model_type = "bert"' in generate(trestle, status=2).stderr
    assert hub.store.seen == []
