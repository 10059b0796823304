"""`task=serve`: the OpenAI API over HTTP."""

import gc
import logging
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import FastAPI
from pydantic import Field

from ..config.job import Job
from ..core.errors import UserError
from ..server.access import AccessPolicy
from ..server.app import build_app
from ..server.service import Service
from .base import Task

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # above the idle timeouts of clients and proxies, so that they close a connection first
FAILURE_DRAIN_SECONDS = 5
# The engine's thread releases the GIL many times in a round, and waits this long for it while a worker parses a body.
SWITCH_INTERVAL_SECONDS = 1e-4
# Compiling a processor's kernel for the first request that uses it would stall every stream.
WARM_UP_LOGITS = {"temperature": 0.5, "top_k": 9, "top_p": 0.9, "frequency_penalty": 0.1, "logit_bias": {0: 0.1}}


class Serve(Task):
    def __init__(
        self,
        host: str = "127.0.0.1",
        port: Annotated[int, Field(ge=0, le=65535)] = 8000,
        served_model_name: Annotated[str, Field(min_length=1)] | None = None,
        allowed_hosts: list[str] | None = None,
        max_queue: Annotated[int, Field(ge=0, le=65536)] = 1024,
        max_body_mb: Annotated[int, Field(ge=1, le=1024)] = 4,
        drain_seconds: Annotated[int, Field(ge=0, le=86400)] = 300,
    ) -> None:
        self.host, self.port, self.served_model_name = host, port, served_model_name
        self.max_queue, self.max_body_bytes, self.drain_seconds = max_queue, max_body_mb * 2**20, drain_seconds
        self.policy = AccessPolicy(host, allowed_hosts or ())

    def create_app(self, job: Job) -> FastAPI:
        job.expected_requests, job.tenant_count = sys.maxsize, self.policy.key_count or 1
        pipeline = job.build_pipeline()
        pipeline.warm_up(**WARM_UP_LOGITS)
        with suppress(UserError):  # a model without a tokenizer or an EOS token takes no grammar
            pipeline.warm_up(json_schema=None, regex=".+")
        pipeline.use_engine_thread()
        service = Service(pipeline, self.served_model_name or job.config.model.path, job.config.n, self.max_queue)
        return build_app(service, self.policy, self.max_body_bytes)

    def run(self, job: Job, output_dir: Path) -> None:
        if job.origin.sweep_directory:
            raise UserError("task=serve runs one config, so it cannot be part of a sweep")
        with self._bind_socket() as listener:  # before the model loads, so that a port in use fails at once
            app = self.create_app(job)
            service: Service = app.state.service
            server = uvicorn.Server(
                uvicorn.Config(
                    app,
                    ws="none",
                    log_level="warning",
                    access_log=False,
                    proxy_headers=False,
                    timeout_keep_alive=KEEP_ALIVE_SECONDS,
                    timeout_graceful_shutdown=self.drain_seconds,
                )
            )

            def stop_after_failure() -> None:
                server.config.timeout_graceful_shutdown, server.should_exit = FAILURE_DRAIN_SECONDS, True

            service.failure_listeners.append(stop_after_failure)
            previous_handler = signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it after the drain
            sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
            gc.freeze()  # a full collection of the libraries' objects would pause every stream
            gc.set_threshold(10_000)
            listener.listen()
            host = f"[{self.host}]" if ":" in self.host else self.host
            log.info("serving %s at http://%s:%d/v1", service.model_name, host, listener.getsockname()[1])
            try:
                server.run([listener])
            finally:
                if not service.failure:
                    service.pipeline.save_memory()
                signal.signal(signal.SIGTERM, previous_handler)
        if service.failure:
            sys.exit(1)

    def _bind_socket(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((self.host, self.port))
        except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
            listener.close()
            raise UserError(f"cannot listen at task.host={self.host} task.port={self.port}: {error}") from None
        return listener
