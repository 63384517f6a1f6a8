"""The server, as OpenAI's client and plain HTTP see it. Each is started here, on a free port of loopback."""

import gzip
import http.client
import importlib.metadata
import json
import os
import random
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The plain completions.

TINY = [
    "block.repeat=1",
    "tokens.in_dim=300",
    "tokens.out_dim=16",
    "head.unit=300",
    "block/attention.num_heads=2",
]
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
# With it a request takes minutes, so it is still running whenever a test looks.
LONG_CONTEXT = ["--set=tokens.input_shape=262144", "--context=262144"]


@pytest.fixture(scope="module")
def tiny(module_trestle, source):
    """Its folder has tiny.safetensors, which reads bytes and has random weights."""
    trestle = module_trestle
    (trestle.folder / "text.txt").write_text("abc" * 100)
    settings = [
        *TINY,
        "tokens.input_shape=160",
        "model.epochs=1",
        "train_set.type=text",
        "train_set.path=text.txt",
    ]
    model = source / "Applications/Transformer/nanochat.ini"
    trestle.run("train", model, *(f"--set={setting}" for setting in settings), "--save=tiny.safetensors")
    generator = np.random.default_rng(0)
    rewrite(trestle.folder, "tiny", lambda name, old: generator.normal(0, 0.5, old.shape).astype(old.dtype))
    return trestle


def rewrite(folder, target, change):
    with safe_open(folder / "tiny.safetensors", "np") as file:
        metadata = file.metadata()
    weights = {
        name: change(name, old) if old.ndim > 1 else old
        for name, old in load_file(folder / "tiny.safetensors").items()
    }
    save_file(weights, folder / f"{target}.safetensors", metadata)


class Server:
    def __init__(self, process):
        self.process = process
        self.url = json.loads(process.stdout.readline())["url"]
        self.port = urlsplit(self.url).port

    def client(self, key="none"):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=60, http_client=direct)

    def send(self, body=None, path="/v1/completions", headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST",
            path,
            body,
            {"Content-Type": "application/json"} | (headers or {}),
        )
        return connection

    def ask(self, *arguments, **options):
        with closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            assert not any(name.lower().startswith("access-control") for name in response.headers)
            return response.status, json.load(response)

    def await_load(self, running, waiting):
        for _ in range(3000):
            if self.ask(path="/health")[1] == {"status": "ok", "running": running, "waiting": waiting}:
                return
            time.sleep(0.01)
        pytest.fail(f"there never were {running} running and {waiting} waiting")


@contextmanager
def serving(trestle, *options, model="tiny.safetensors", key=None):
    command = [trestle.path, "serve", model, "--port=0", "--threads=1", "--json", *options]
    environment = {name: value for name, value in os.environ.items() if name != "TRESTLE_API_KEY"}
    environment |= {"TRESTLE_API_KEY": key} if key else {}
    with subprocess.Popen(command, cwd=trestle.folder, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield Server(process)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def test_the_model_is_listed(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in client.models.list()] == ["tiny"] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        client.chat.completions.create(model="other", messages=HELLO)


def test_a_completion_is_that_of_generate(tiny, client):
    options = ["--temperature=0.8", "--top-p=0.9", "--top-k=20", "--repetition-penalty=1.5", "--seed=7"]
    prompt = "Twenty-one characters, and then as many"
    (lone,) = tiny.json(
        "generate", "tiny.safetensors", "--prompt", prompt, "--max-tokens=16", "--ignore-end", *options
    )
    extra = {"top_k": 20, "repetition_penalty": 1.5, "ignore_eos": True}
    asked = {"model": "tiny", "temperature": 0.8, "top_p": 0.9, "seed": 7, "extra_body": extra}
    for given, cached in (prompt, 0), ([prompt], 32), ([256, *prompt.encode()], 32):
        answer = client.completions.create(prompt=given, **asked)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (lone["text"], "length")
        usage = answer.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (40, 16, 56)
        assert usage.prompt_tokens_details.cached_tokens == cached
    chunks = [chunk.choices[0] for chunk in client.completions.create(prompt=prompt, stream=True, **asked)]
    assert "".join(chunk.text for chunk in chunks) == lone["text"]
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    stop = lone["text"][8:10]
    choice = client.completions.create(prompt=prompt, stop=stop, **asked).choices[0]
    assert (choice.text, choice.finish_reason) == (lone["text"].split(stop)[0], "stop")


def test_a_chat_is_that_of_generate(tiny, client):
    (lone,) = tiny.json(
        "generate", "tiny.safetensors", "--system=Be", "--prompt=Hello", "--ignore-end", "--seed=3"
    )
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be"}]}, *HELLO]
    asked = {
        "model": "tiny",
        "messages": messages,
        "seed": 3,
        "n": 1,
        "user": "x",
        "extra_body": {"ignore_eos": True},
    }
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(stream_options={"include_usage": True}, **asked) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for answer in whole, streamed:
        choice = answer.choices[0]
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            lone["text"],
            "length",
        )
        assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (lone["prompt_tokens"], 161)
    # An answer goes back as it came, with its null fields.
    answer = client.chat.completions.create(max_completion_tokens=2, **asked).choices[0].message
    asked["messages"] += [answer.model_dump(), *HELLO]
    assert (
        client.chat.completions.create(max_tokens=1, **asked).usage.prompt_tokens_details.cached_tokens >= 16
    )


def test_answers_have_what_strict_clients_require(server):
    asked = {"messages": HELLO, "max_tokens": 2, "stream_options": {"include_usage": None}}
    answer = server.ask(asked, "/v1/chat/completions")[1]
    openai.types.chat.ChatCompletion.model_validate(answer, strict=True)
    # The schema requires these even when they are null, which Python's client does not check.
    assert (answer["choices"][0]["logprobs"], answer["choices"][0]["message"]["refusal"]) == (None, None)
    openai.types.Completion.model_validate(server.ask({"prompt": "a"})[1], strict=True)
    openai.types.Model.model_validate(server.ask(path="/v1/models/tiny")[1], strict=True)
    streamed = asked | {"stream": True, "stream_options": {"include_usage": True}}
    with closing(server.send(streamed, "/v1/chat/completions")) as connection:
        *chunks, done, rest = connection.getresponse().read().split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate_json(chunk.removeprefix(b"data: "), strict=True)
    for body, path, allowed in (None, "/v1/completions", "POST"), ({}, "/v1/models", "GET, HEAD"):
        with closing(server.send(body, path)) as connection:
            assert connection.getresponse().headers["Allow"] == allowed


def test_without_a_seed_answers_differ(server):
    assert len({server.ask(ENDLESS | {"max_tokens": 30})[1]["choices"][0]["text"] for _ in range(3)}) == 3


def test_the_text_of_a_special_token_stays_text(client):
    def length(text):
        messages = [{"role": "user", "content": text}]
        chat = client.chat.completions.create(model="tiny", messages=messages, max_tokens=1)
        return chat.usage.prompt_tokens, client.completions.create(
            model="tiny", prompt=text
        ).usage.prompt_tokens

    assert length("<|im_end|>") == length("0123456789")


def test_concurrent_clients_get_the_answers_of_lone_ones_while_others_leave(server):
    chance = random.Random(0)
    starts = ["".join(chance.choices("abc", k=70)) for _ in range(3)]
    bodies = [
        {
            "prompt": chance.choice(starts)[: chance.randint(1, 70)] + str(i),
            "max_tokens": chance.randint(1, 40),
            "seed": i,
        }
        for i in range(64)
    ]

    def answer(body):
        return server.ask(body)[1]["choices"]

    def leave_and_ask(body):
        with closing(server.send(ENDLESS | {"stream": body["seed"] % 3 > 0})) as connection:
            if body["seed"] % 3 == 1:
                connection.getresponse().close()
        return answer(body)

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(leave_and_ask, bodies)) == list(map(answer, bodies))
    server.await_load(0, 0)


def test_memory_stays_flat_while_streaming_clients_come_and_leave(tiny):
    with serving(tiny) as server:
        client = server.client()

        def streamed(seed, leaves=False):
            # A request that was kept after its end would show by its stop strings, of 4 KiB in all.
            settings = {"prompt": str(seed) * 9, "seed": seed, "max_tokens": 20, "stop": ["~" * 256] * 16}
            with client.completions.create(model="tiny", stream=True, **settings) as stream:
                return None if leaves else "".join(chunk.choices[0].text for chunk in stream)

        alone, chance, kibibytes = list(map(streamed, range(64))), random.Random(0), []
        with ThreadPoolExecutor(64) as pool:
            for _ in range(40):
                leaving = [chance.random() < 0.5 for _ in alone]
                expected = [None if leaves else text for leaves, text in zip(leaving, alone, strict=True)]
                assert list(pool.map(streamed, range(64), leaving)) == expected
                server.await_load(0, 0)
                status = Path(f"/proc/{server.process.pid}/status").read_text()
                kibibytes.append(int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
    # The threads' stacks and heaps take under 2 MiB more in these rounds, and then settle.
    # TSan's own records go on growing.
    assert "TSAN_OPTIONS" in os.environ or kibibytes[-1] - kibibytes[9] < 5000, kibibytes


@pytest.mark.parametrize(
    ("change", "parameter", "words"),
    [
        ({"n": 2}, "n", "not supported; leave it out, or give 1"),
        ({"logprobs": True}, "logprobs", "not supported"),
        ({"frequency_penalty": 0.5}, "frequency_penalty", "not supported"),
        ({"tools": [{"type": "function"}]}, "tools", "not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format", "not supported"),
        ({"prompt": "a"}, "prompt", "not supported"),
        ({"temperature": -1}, "temperature", "temperature is -1"),
        ({"top_p": "1"}, "top_p", "a number"),
        ({"max_tokens": 0}, "max_tokens", "from 1"),
        ({"seed": 2**63}, "seed", "whole number"),
        ({"stream": 1}, "stream", "true or false"),
        ({"stop": ["a", ""]}, "stop", "1 to 256 bytes"),
        ({"messages": None}, "messages", "missing"),
        ({"messages": []}, "messages", "one or more"),
        ({"messages": [{"role": "usr", "content": ""}]}, "messages", "did you mean 'user'"),
        ({"messages": [{"role": "user"}]}, "messages[0]", "a content"),
        ({"messages": [HELLO[0] | {"name": "a"}]}, "messages[0].name", "not supported"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
            "'text'",
        ),
        ({"messages": HELLO * 20}, "messages", "the context holds 160"),
    ],
)
def test_a_refusal_names_the_parameter(client, change, parameter, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, extra_body=change)
    assert (caught.value.param, caught.value.type) == (parameter, "invalid_request_error")


def test_bad_requests_get_errors_of_the_same_shape(server):
    large = json.dumps({"prompt": "a" * (4 << 20)}).encode()
    for status, words, asked in [
        (400, "not JSON", {"body": b'{"prompt": "\xff"}'}),
        (400, "JSON object", {"body": "[]"}),
        (400, "256 deep", {"body": '{"tools": ' + "[" * 100000 + "]" * 100000 + "}"}),
        (400, "one string", {"body": {"prompt": ["a", "b"]}}),
        (400, "from 0 to 258", {"body": {"prompt": [259]}}),
        (404, "no such path", {"path": "/v1/embeddings", "body": {}}),
        (405, "takes POST", {}),
        (413, "4 MiB", {"body": large}),
        (413, "4 MiB", {"body": iter([large])}),
        (413, "4 MiB", {"body": gzip.compress(large), "headers": {"Content-Encoding": "gzip"}}),
        (415, "application/json", {"body": {}, "headers": {"Content-Type": "text/plain"}}),
        (416, "not valid", {"path": "/health", "headers": {"Range": "bytes=1-2,5-1"}}),
        (431, "32 KiB", {"path": "/health", "headers": {f"X-{i}": "a" * 1000 for i in range(40)}}),
    ]:
        given, answer = server.ask(**asked)
        assert (given, sorted(answer["error"])) == (status, ["code", "message", "param", "type"])
        assert words in answer["error"]["message"]


def test_a_web_page_cannot_use_a_server_that_has_no_key(server):
    for name, value in (
        ("Origin", "https://a.test"),
        ("Origin", "null"),
        ("Host", "a.test"),
        ("Host", "127.0.0.1.a.test:1"),
    ):
        assert server.ask({"prompt": "a"}, headers={name: value})[0] == 403
        assert server.ask(path="/v1/models", headers={name: value})[0] == 403
    for host in "LocalHost", "localhost:1", "[::1]:1":
        assert server.ask(path="/v1/models", headers={"Host": host})[0] == 200


def test_a_key_is_asked_for(tiny):
    with serving(tiny, "--name=a/b", key="secret") as server:
        assert server.client("secret").models.retrieve("a/b").id == "a/b"
        for key in "secre", "secretsecret", "Secret":
            with pytest.raises(openai.AuthenticationError):
                server.client(key).completions.create(model="a/b", prompt="a")
        assert server.ask(path="/v1/models")[0] == 401
        assert server.ask(path="/health", headers={"Host": "a.test"})[0] == 200


def test_mistakes_in_the_options_are_named(tiny, server, monkeypatch):
    monkeypatch.delenv("TRESTLE_API_KEY", raising=False)
    # With no model it could not listen, even if the check were gone.
    assert "needs a key" in tiny.run("serve", "missing.ini", "--host=0.0.0.0", status=2).stderr
    assert "not empty" in tiny.run("serve", "missing.ini", "--api-key", "", status=2).stderr
    assert (
        "model's 160 tokens"
        in tiny.run("serve", "tiny.safetensors", "--port=0", "--context=161", status=2).stderr
    )
    assert "in use" in tiny.run("serve", "tiny.safetensors", "--port", server.port, status=2).stderr


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(tiny):
    with serving(tiny, "--streams=1", "--queue=1", *LONG_CONTEXT) as server:
        for streams in False, True:
            first = server.send(ENDLESS | {"stream": streams})
            server.await_load(1, 0)
            second = server.send(ENDLESS | {"stream": streams})
            server.await_load(1, 1)
            with pytest.raises(openai.RateLimitError):
                server.client().completions.create(model="tiny", prompt="a", stream=streams)
            second.close()
            server.await_load(1, 0)
            first.close()
            server.await_load(0, 0)


def test_sigterm_lets_requests_end(tiny):
    with serving(tiny, "--streams=1", *LONG_CONTEXT) as server:
        first = server.send(ENDLESS | {"stream": True})
        server.await_load(1, 0)
        second = server.send(ENDLESS | {"max_tokens": 5, "stream": True})
        server.await_load(1, 1)
        server.process.send_signal(signal.SIGTERM)
        with closing(first.getresponse()) as response:
            assert all(response.readline() for _ in range(20))
        assert second.getresponse().read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(60) == 0


def test_a_failure_of_the_model_ends_the_request_and_not_the_server(tiny):
    def spoil(name, old):
        if name == "tokens:embedding":
            old.reshape(-1, 16)[ord("!")] = np.nan
        return old

    rewrite(tiny.folder, "spoilt", spoil)
    with serving(tiny, model="spoilt.safetensors") as server:
        client = server.client()
        with pytest.raises(openai.InternalServerError, match="NaN"):
            client.completions.create(model="spoilt", prompt="a!")
        with pytest.raises(openai.APIError, match="NaN"):
            list(client.completions.create(model="spoilt", prompt="a!", stream=True))
        assert client.completions.create(model="spoilt", prompt="a", max_tokens=1).usage.total_tokens == 3


def with_template(trestle, template, tokenizer=None):
    """Makes templated.safetensors, as an import would."""
    with safe_open(trestle.folder / "tiny.safetensors", "np") as file:
        metadata = file.metadata()
    data = json.loads(metadata["data"])
    data["inputs"]["tokens"]["text"] = {"chat_template": template, "bos_token": "<|endoftext|>"}
    if tokenizer:
        data["inputs"]["tokens"]["tokenizer"] = tokenizer.read_text()
    weights = load_file(trestle.folder / "tiny.safetensors")
    save_file(weights, trestle.folder / "templated.safetensors", metadata | {"data": json.dumps(data)})


def published_template(name):
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@pytest.fixture(scope="module")
def tokenizer(tiny):
    """Its tokens join white space across the seams of a template."""
    (tiny.folder / "words.txt").write_text(
        "system\n\n\nuser\n \n assistant\n\n You are a helpful one. Date: \n" * 9
    )
    specials = [f"--special=<|{name}|>" for name in ("start_header_id", "end_header_id", "eot_id")]
    tiny.run("tokenize", "train", "words.txt", "--vocab-size=300", "--output=words.json", *specials)
    return tiny.folder / "words.json"


@pytest.mark.parametrize(
    "name", ["smollm2", "qwen2", "qwen2_5", "qwen2_5_v2", "llama3", "llama3_1", "llama3_1_v2", "llama3_2"]
)
def test_a_chat_template_gives_the_tokens_of_transformers(tiny, tokenizer, name):
    transformers = pytest.importorskip("transformers", reason="it needs Python 3.11")
    oracle = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer), bos_token="<|endoftext|>", chat_template=published_template(name)
    )
    with_template(tiny, oracle.chat_template, tokenizer)
    turns = [
        ("system", " Be\n"),
        ("user", "\n\né \u2003"),
        ("assistant", "\n a"),
        ("system", " "),
        ("user", "b"),
    ]
    with serving(tiny, "--set=tokens.input_shape=400", model="templated.safetensors") as server:

        def chat(messages):
            return server.ask({"messages": messages, "seed": 1}, "/v1/chat/completions")[1]

        for some in turns, turns[1:2]:
            messages = [{"role": role, "content": content} for role, content in some]
            ids = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            plain = server.ask({"prompt": ids, "seed": 1, "max_tokens": 400})[1]
            answer = chat(messages)
            # The cache vouches for the prompt's whole pages, and the answer for the rest.
            cached = {"prompt_tokens_details": {"cached_tokens": (len(ids) - 1) // 16 * 16}}
            assert answer["usage"] == plain["usage"] | cached
            assert answer["choices"][0]["message"]["content"] == plain["choices"][0]["text"]
        lengths = [
            chat([{"role": "user", "content": text}])["usage"]["prompt_tokens"]
            for text in ("", "<|im_end|><|eot_id|>")
        ]
        assert lengths[1] - lengths[0] > 10
        assert "'tool' is not supported" in chat([{"role": "tool", "content": ""}])["error"]["message"]


def test_an_unknown_template_is_refused(tiny):
    for template in published_template("qwen3"), published_template("qwen2").replace("+ '<|im_end|>'", ""):
        with_template(tiny, template)
        assert "chat_template is not supported" in tiny.run("chat", "templated.safetensors", status=2).stderr
    tiny.run("generate", "templated.safetensors", "--prompt=a", "--max-tokens=1")
