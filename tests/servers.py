"""Servers for the tests, on free ports of loopback."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
import uvicorn

from specpipe.config.parts import build_part
from specpipe.task import Serve
from support import ROOT, make_job


class RunningServer:
    def __init__(self, port, service=None):
        self.address, self.service = f"127.0.0.1:{port}", service
        self.url = f"http://{self.address}"
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=120)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **{"temperature": 0} | options)

    def chat(self, text="Hello", **options):
        options = {"temperature": 0, "max_tokens": 40, "messages": [{"role": "user", "content": text}]} | options
        return self.client.chat.completions.create(model="tiny", **options)

    def read_metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", self.http.get("/metrics").text, re.M)))


def wait_until(is_ready):
    deadline = time.monotonic() + 60
    while not is_ready():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serve_in_thread(directory, *overrides):
    job = make_job(directory, "task=serve", "task.served_model_name=tiny", *overrides)
    app = build_part("task", job.config.task, Serve).create_app(job)
    server = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        running = RunningServer(listener.getsockname()[1], app.state.service)
        try:
            yield running
        finally:
            running.http.close()
            server.should_exit = True
            thread.join()


@contextmanager
def serve_in_process(directory, *overrides):
    defaults = [f"model.path={directory}", "runtime.device=cpu", "task.port=0", "task.served_model_name=tiny"]
    command = [sys.executable, ROOT / "run.py", "task=serve", *defaults, *overrides]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while not (match := re.search(r"127.0.0.1:(\d+)/v1", "".join(lines))):
                lines.append(process.stderr.readline())
                assert lines[-1], lines
            yield RunningServer(int(match[1])), process
        finally:
            process.kill()
