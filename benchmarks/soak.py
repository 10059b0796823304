"""Load a running server with mixed requests: a tenth are malformed, and a tenth disconnect.

It fails on a status of 500 or more, on an answer that differs from the same request alone, and on KV pages that stay
in use. It prints the server's resident memory as it goes.
"""

import argparse
import http.client
import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

WORDS = "the of river engine why count list code seven 山 é write a short long story".split()  # noqa: SIM905
SETTINGS = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "n": 2},
    {"temperature": 0, "stop": ["e ", "\n"]},
    {"temperature": 0.5, "speculation": False},
    {"temperature": 0, "prompt_logprobs": 1},
    {"temperature": 1, "frequency_penalty": 0.5, "cache_salt": "a"},
    {"temperature": 1, "structured_outputs": {"regex": "[a-z]{3,9}"}},
)
FIELDS = (
    *("messages", "prompt", "model", "n", "seed", "stop", "temperature", "top_p", "top_k", "max_tokens", "min_tokens"),
    *("logit_bias", "logprobs", "top_logprobs", "prompt_logprobs", "echo", "stream", "stream_options", "tools"),
    *("tool_choice", "response_format", "structured_outputs", "chat_template_kwargs", "stop_token_ids", "cache_salt"),
    *("prediction", "bad_words", "continue_final_message", "repetition_penalty", "reasoning_effort"),
)
BAD_VALUES = (-7, 10**30, 1e300, float("nan"), "", "\ud800", [], [[]], [10**9], [{}], {"a": 1}, {"9999999": 1}, True)


def build_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 20)))
    body = {"max_tokens": rng.randint(1, 24), "seed": rng.randrange(100)} | rng.choice(SETTINGS)
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text} | rng.choice([{}, {"logprobs": 2}])
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


def send_request(address: str, path: str, data: str, disconnect_seconds: float | None = None) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection(address, timeout=600)) as connection:
        connection.request("POST" if data else "GET", path, data)
        if disconnect_seconds is not None:
            time.sleep(disconnect_seconds)
            return 0, b""
        response = connection.getresponse()
        return response.status, response.read()


def get_answer(address: str, path: str, body: dict[str, Any], is_streamed: bool) -> dict[int, tuple]:
    """Return each choice's text, tokens, logprobs and finish reason."""
    status, data = send_request(address, path, json.dumps(body | {"stream": is_streamed, "return_token_ids": True}))
    assert status == 200, (body, status, data)
    answers = {}
    for chunk in map(json.loads, re.findall(rb"^data: (\{.*)$", data, re.MULTILINE) if is_streamed else [data]):
        for choice in chunk["choices"]:
            text, token_ids, logprobs, _ = answers.get(choice["index"], ("", [], [], None))
            text += choice.get("text") or choice.get("delta", choice.get("message", {})).get("content") or ""
            logprobs += (choice["logprobs"] or {}).get("token_logprobs", [])
            answers[choice["index"]] = text, token_ids + choice["token_ids"], logprobs, choice["finish_reason"]
    return answers


def read_metric(address: str, name: str) -> float:
    text = send_request(address, "/metrics", "")[1].decode()
    return float(re.search(rf"^{name}\b\S* (\S+)$", text, re.MULTILINE)[1])


def run_soak(address: str, request_count: int, client_count: int, distinct_count: int) -> Counter[str]:
    requests = [build_request(random.Random(index)) for index in range(distinct_count)]
    solo_answers = [get_answer(address, *request, is_streamed=False) for request in requests]

    def run_request(number: int) -> str:
        rng = random.Random(-number)
        path, body = requests[index := rng.randrange(distinct_count)]
        if number % 1000 == 999:
            print(f"{number + 1} requests: {read_metric(address, 'process_resident_memory_bytes') / 1e6:.1f} MB")
        if number % 10 == 0:
            data = json.dumps(body | {rng.choice(FIELDS): rng.choice(BAD_VALUES)})
            status, reply = send_request(address, path, data[: rng.choice([None, None, len(data) // 2])])
            assert status < 500, (data, status, reply)
            return f"malformed, status {status}"
        if number % 10 == 1:
            data = json.dumps(body | {"stream": rng.random() < 0.5, "max_tokens": 100})
            send_request(address, path, data, disconnect_seconds=rng.random() ** 4)
            return "disconnected"
        assert get_answer(address, path, body, rng.random() < 0.5) == solo_answers[index], body
        return "identical"

    with ThreadPoolExecutor(client_count) as pool:
        outcomes = Counter(pool.map(run_request, range(request_count)))
    deadline = time.monotonic() + 10
    while any(read_metric(address, f"vllm:{name}") for name in ("num_requests_running", "kv_cache_usage_perc")):
        assert time.monotonic() < deadline, "requests or KV pages are still in use"
        time.sleep(0.05)
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="host:port of a server without API keys")
    parser.add_argument("--requests", type=int, default=10000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--distinct", type=int, default=300, help="the number of distinct valid requests")
    arguments = parser.parse_args()
    print(dict(run_soak(arguments.address, arguments.requests, arguments.clients, arguments.distinct)))
