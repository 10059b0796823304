"""Access control, limits, clients that misbehave, and the end of the process."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from servers import serve_in_process, serve_in_thread, wait_until
from specpipe import UserError
from specpipe.server import transport
from specpipe.server.access import AccessPolicy
from specpipe.server.errors import ApiError
from support import make_job

SLOW_DRAFTER = "drafter=custom", "drafter._target_=support.SlowDrafter", "tree=chain"


@pytest.fixture(scope="module")
def slow_server(tiny):
    with serve_in_thread(tiny, *SLOW_DRAFTER, "runtime.max_batch=1", "task.max_queue=1") as running:
        yield running


def open_request(server, **body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", int(server.address.partition(":")[2])))
    data = json.dumps({"prompt": "a", "max_tokens": 250} | body)
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    return connection


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.invalid"])
def test_another_host_than_loopback_needs_keys(monkeypatch, host):
    monkeypatch.delenv("SPECPIPE_API_KEYS", raising=False)
    with pytest.raises(UserError, match="SPECPIPE_API_KEYS"):
        AccessPolicy(host, ())
    monkeypatch.setenv("SPECPIPE_API_KEYS", " , ")
    with pytest.raises(UserError, match="0 keys"):
        AccessPolicy(host, ())


@pytest.mark.parametrize(
    ("headers", "client", "is_allowed"),
    [
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, "127.0.0.1", True),
        ({"host": "[::1]:8000"}, "::1", True),
        ({"host": "Proxy.Invalid:443"}, "127.0.0.1", True),
        ({"host": "localhost.example.invalid"}, "127.0.0.1", False),
        ({"host": "example.invalid@localhost"}, "127.0.0.1", False),
        ({}, "127.0.0.1", False),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, "127.0.0.1", False),
        ({"host": "localhost:8000", "origin": "null"}, "127.0.0.1", False),
        ({"host": "localhost:8000", "sec-fetch-site": "cross-site"}, "127.0.0.1", False),
        ({"host": "localhost:8000"}, "192.0.2.1", False),
    ],
)
def test_without_keys_only_local_programs_are_served(monkeypatch, headers, client, is_allowed):
    monkeypatch.delenv("SPECPIPE_API_KEYS", raising=False)
    raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"headers": raw_headers, "path": "/v1/models", "client": (client, 1)}
    policy = AccessPolicy("127.0.0.1", ["proxy.invalid"])
    if is_allowed:
        assert policy.authorize_request(scope) == 0
    else:
        with pytest.raises(ApiError) as refusal:
            policy.authorize_request(scope)
        assert refusal.value.status == 403


@pytest.mark.parametrize("mode", ["recall", "suffix", "ngram_mod", "lookahead"])
def test_keys_guard_all_but_health_and_share_no_state(tiny, monkeypatch, mode):
    monkeypatch.setenv("SPECPIPE_API_KEYS", "first, second")
    settings = ["drafter.window=2", "drafter.ngram=3", "drafter.guesses=3"] if mode == "lookahead" else ["tree=dynamic"]
    with serve_in_thread(tiny, f"mode={mode}", "runtime.max_batch=2", *settings) as server:

        def complete(key, **fields):
            server.client.api_key = key
            timings = server.complete("A private text", max_tokens=100, extra_body=fields).timings
            return timings["cache_n"], timings["draft_n"], timings["draft_n_accepted"]

        assert server.http.get("/health").status_code == 200
        assert {server.http.get(path).status_code for path in ("/metrics", "/v1/models", "/tokenize", "/x")} == {401}
        with pytest.raises(openai.AuthenticationError):
            complete("firs")
        cold, warm = complete("first"), complete("first")
        assert (cold[0], warm[0], warm[2] > cold[2]) == (0, 13, True)
        assert complete("second") == cold
        assert complete("first", cache_salt="other")[0] == 0


def test_a_custom_drafter_must_declare_that_it_separates_keys(tiny):
    job = make_job(tiny, *SLOW_DRAFTER)
    job.tenant_count = 2
    with pytest.raises(UserError, match="isolates_tenants"):
        _ = job.plan


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_full_queue_is_refused_and_a_disconnect_frees_it(slow_server, is_streamed):
    server = slow_server
    with open_request(server, stream=is_streamed), open_request(server, stream=is_streamed):
        wait_until(
            lambda: server.read_metric("num_requests_waiting") == server.read_metric("num_requests_running") == 1
        )
        with pytest.raises(openai.RateLimitError):
            server.complete()
        start = server.read_metric("generation_tokens_total")
    wait_until(lambda: not server.read_metric("num_requests_running") + server.read_metric("kv_cache_usage_perc"))
    assert server.read_metric("generation_tokens_total") - start < 20
    assert server.complete(max_tokens=1).usage.completion_tokens == 1


def test_a_slow_tokenization_does_not_stall_a_stream(slow_server, monkeypatch):
    stream, tokenizer = slow_server.complete(stream=True, max_tokens=4), slow_server.service.pipeline.tokenizer
    started, released = threading.Event(), threading.Event()
    monkeypatch.setattr(tokenizer, "encode_raw_prompt", lambda _: [started.set(), released.wait(60)] and [1])
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(slow_server.complete, max_tokens=1)
        assert started.wait(60)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert not blocked.done()
        released.set()
        assert blocked.result().usage.prompt_tokens == 1


def test_a_stalled_reader_is_dropped(tiny, monkeypatch):
    monkeypatch.setattr(transport, "CLIENT_TIMEOUT_SECONDS", 0.3)
    body = {"prompt": "a" * 200, "n": 64, "max_tokens": 1, "prompt_logprobs": 20, "stream": True}
    overrides = "mode=none", "runtime.max_batch=1", "task.max_queue=63"
    with serve_in_thread(tiny, *overrides) as server, open_request(server, **body) as connection:
        wait_until(lambda: server.read_metric("generation_tokens_total"))
        wait_until(lambda: server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200)
        assert b"[DONE]" not in b"".join(iter(lambda: connection.recv(1 << 20), b""))


@pytest.mark.slow
def test_sigterm_drains_and_prompts_are_not_logged(tiny):
    with serve_in_process(tiny, *SLOW_DRAFTER) as (server, process):
        assert server.http.post("/v1/completions", json={"prompt": ["private", 1]}).status_code == 400
        stream = server.complete("private", stream=True, max_tokens=6)
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert (process.wait(60), process.stderr.read()) == (0, "")


@pytest.mark.slow
def test_an_engine_failure_ends_the_requests_and_the_process(tiny):
    with serve_in_process(tiny, "drafter=custom", "drafter._target_=support.FailingDrafter") as (server, process):
        stream = server.complete("a", stream=True, max_tokens=250)
        with pytest.raises(openai.InternalServerError):
            server.complete("a" * 100)
        with pytest.raises(openai.APIError, match="the engine failed"):
            list(stream)
        assert process.wait(60) == 1
        assert "a scripted failure" in process.stderr.read()


def test_a_port_in_use_is_refused(command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        code, _, err = command("task=serve", f"task.port={listener.getsockname()[1]}")
    assert (code, "cannot listen at task.host" in err) == (1, True)
