"""The owner of an `EngineCore`. Any thread sends it commands, and it hands each step's outputs to their generations."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from ..engine.core import EngineCore
from ..engine.request_state import RequestState
from .generation import Generation


class EngineClient:
    """The thread that calls `step` owns the engine, so a task that steps it decides exactly what each batch holds."""

    def __init__(self, engine: EngineCore) -> None:
        self.engine = engine
        self._commands: deque[Callable[[], None]] = deque()
        self._generations: dict[RequestState, Generation] = {}  # those that have not been published

    def submit_generations(self, generations: Iterable[Generation]) -> None:
        """They enter the queue together."""
        self._send_command(partial(self._add_requests, list(generations)))

    def cancel_generation(self, generation: Generation) -> None:
        self._send_command(partial(self._abort_request, generation))

    def call_between_steps(self, function: Callable[[], None]) -> None:
        self._run_commands()
        function()

    def step_until(self, is_ready: Callable[[], bool]) -> None:
        self._run_commands()
        while not is_ready():
            self.step()

    def step(self) -> None:
        self._run_commands()
        try:
            self._process_step()
        except BaseException as error:
            self._fail_running(error)
            raise

    def _send_command(self, command: Callable[[], None]) -> None:
        self._commands.append(command)

    def _run_commands(self) -> None:
        while self._commands:
            self._commands.popleft()()

    def _add_requests(self, generations: list[Generation]) -> None:
        for generation in generations:
            self._generations[generation.state] = generation
            self.engine.add_request(generation.state)

    def _abort_request(self, generation: Generation) -> None:
        if generation.state in self._generations:
            generation.set_finish_reason("cancelled")
            self._publish_result(generation)

    def _publish_result(self, generation: Generation, error: BaseException | None = None) -> None:
        self.engine.abort_request(generation.state)  # the engine does not see stop strings
        del self._generations[generation.state]
        generation.publish_result(error)

    def _process_step(self) -> None:
        outputs, start = self.engine.step(), time.perf_counter()
        for output in outputs:
            self._generations[output.state].process_output(output)
        # Detokenization is part of a round's time, unless the device is already running the next round.
        seconds = 0.0 if self.engine.pending_step else time.perf_counter() - start
        decoding_count = sum(bool(output.stage_seconds) for output in outputs)
        for output in outputs:
            generation = self._generations[output.state]
            if output.stage_seconds:
                generation.add_decode_time(seconds, {"emit": seconds / decoding_count})
            if generation.result.finish_reason:
                self._publish_result(generation)
            else:
                generation.publish_progress()

    def _fail_running(self, error: BaseException, raised_by_wait: BaseException | None = None) -> None:
        self.engine.abort_running()
        for generation in [generation for state, generation in self._generations.items() if state.finish]:
            if not generation.result.finish_reason:
                generation.set_finish_reason("error" if isinstance(error, Exception) else "cancelled", repr(error))
            self._publish_result(generation, raised_by_wait)


class EngineThread(EngineClient):
    """A thread of its own runs the engine while there is work, whether or not anyone reads the results."""

    def __init__(self, engine: EngineCore) -> None:
        super().__init__(engine)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def call_between_steps(self, function: Callable[[], None]) -> None:
        future: Future[None] = Future()

        def run_function() -> None:
            try:
                function()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        self._send_command(run_function)
        future.result()

    def step_until(self, is_ready: Callable[[], bool]) -> None:
        """The thread steps unasked."""

    def step(self) -> None:
        raise RuntimeError("step() is for a pipeline without an engine thread")

    def _send_command(self, command: Callable[[], None]) -> None:
        with self._lock:
            self._commands.append(command)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_loop, name="specpipe-engine", daemon=True)
                atexit.register(self._stop_thread)
                self._thread.start()

    def _run_loop(self) -> None:
        try:
            self.engine.runner.backend.bind_thread()
            while self._keep_running():
                self._run_commands()
                try:
                    self._process_step()
                except BaseException as error:
                    if not self.engine.scheduler.running:  # no request to blame, so the next step would fail too
                        raise
                    self._fail_running(error, error)
        except BaseException as error:
            while self._keep_running(is_broken=True):
                self._run_commands()
                self._abort_all(error)

    def _keep_running(self, is_broken: bool = False) -> bool:
        """If it returns False, the next command starts a new thread."""
        with self._lock:
            if self._commands or (self._generations if is_broken else self.engine.has_work):
                return True
            self._thread = None
            atexit.unregister(self._stop_thread)
            return False

    def _abort_all(self, error: BaseException | None = None) -> None:
        for generation in list(self._generations.values()):
            generation.result.finish_reason = "error" if error else "cancelled"
            self._publish_result(generation, error)

    def _stop_thread(self) -> None:
        """The interpreter must not shut down under a running kernel."""
        if thread := self._thread:
            self._commands.append(self._abort_all)
            thread.join()
