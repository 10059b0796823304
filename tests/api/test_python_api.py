import subprocess
import sys
import threading
import time

import hydra
import pytest

import specpipe
from specpipe import UserError
from support import ROOT, Oracle, make_pipeline, random_tokens


@pytest.fixture(scope="module")
def pipeline(tiny):
    return specpipe.load(f"model.path={tiny}", "runtime.device=cpu", "max_new_tokens=50", "runtime.max_batch=2")


def test_streaming_gives_the_text_of_generate(pipeline):
    pieces = list(pipeline.stream("Hello"))
    assert len(pieces) > 1
    assert "".join(pieces) == pipeline.generate("Hello").text


def load_gated(tiny):
    """A pipeline with an engine thread, and logits settings that make a request wait for a permit for each token."""
    permits = threading.Semaphore(0)
    settings = {"custom": {"gate": lambda *_: None if permits.acquire(timeout=60) else 1 / 0}}
    return (
        specpipe.load(f"model.path={tiny}", "runtime.device=cpu", "mode=none", "max_new_tokens=50"),
        settings,
        permits,
    )


def test_cancelling_keeps_what_was_generated(tiny):
    pipeline, gated, permits = load_gated(tiny)
    stream = pipeline.stream("Cancel me", logits=gated)
    permits.release(10)
    for _ in stream:
        stream.cancel()
        permits.release()
    token_count = len(stream.result.token_ids)
    assert stream.result.finish_reason == "cancelled"
    assert 0 < token_count <= 11
    assert stream.result.token_ids == pipeline.generate("Cancel me").token_ids[:token_count]


def test_leaving_a_stream_or_cancelling_before_the_start_frees_the_slot(tiny):
    pipeline, gated, permits = load_gated(tiny)
    left, unstarted = pipeline.stream("Leave me", logits=gated), pipeline.stream("Never")
    unstarted.cancel()
    permits.release(10)
    for _ in left:
        threading.Timer(0.5, permits.release, [2]).start()
        with pytest.raises(UserError, match="running_count=1"):
            pipeline.forget()
        break
    permits.release(20)
    assert [result.finish_reason for result in pipeline.generate_all(["a", "b"])] == ["length"] * 2
    assert (left.result.finish_reason, unstarted.result.finish_reason) == ("cancelled", "cancelled")
    assert unstarted.result.token_ids == []


def test_an_unread_stream_runs_to_its_end_and_delays_no_other_request(pipeline):
    unread, deadline = pipeline.stream("Nobody reads this"), time.monotonic() + 60
    while not unread.finished and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(unread.result.token_ids) == 50
    assert "".join(unread) == unread.result.text
    unread = pipeline.stream("Nobody reads this either", max_new_tokens=200)
    assert pipeline.generate("Hello", max_new_tokens=5).finish_reason == "length"
    assert unread.wait().finish_reason == "length"


def test_an_exception_on_the_engine_thread_reaches_the_caller_and_leaves_a_usable_pipeline(pipeline, monkeypatch):
    expected = pipeline.generate("x").token_ids
    for target, name in (pipeline.stages.verifier, "verify"), (pipeline.engine.runner.cache, "choose_slot"):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(target, name, lambda *_: 1 / 0)
            pipeline.generate("x")
        assert pipeline.generate("x").token_ids == expected


@pytest.mark.slow
def test_a_program_can_exit_with_a_request_running(tiny):
    stream = f"specpipe.load('model.path={tiny}').stream('x')"
    program = f"import specpipe; pieces = iter({stream}); next(pieces); print('done')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (0, "done\n", False)


def test_threads_share_a_pipeline(pipeline):
    prompts, texts = list("abcdef"), {}
    threads = [threading.Thread(target=lambda p=p: texts.update({p: "".join(pipeline.stream(p))})) for p in prompts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert texts == {prompt: pipeline.generate(prompt).text for prompt in prompts}


def test_an_interrupted_round_leaves_a_usable_pipeline(tiny):
    class Interrupting(Oracle):
        armed = False

        def commit(self, scored, path):
            if self.armed:
                self.armed = False
                raise KeyboardInterrupt

    pipeline = make_pipeline(tiny, "tree=chain", "max_new_tokens=9", drafter=Interrupting([1] * 9))
    expected, stream = pipeline.generate("x").token_ids, pipeline.stream("x")
    pipeline.stages.drafter.armed = True
    with pytest.raises(KeyboardInterrupt):
        stream.wait()
    assert stream.result.finish_reason == "cancelled"
    assert pipeline.generate("x").token_ids == expected


def test_seeds_repeat_and_requests_differ(tiny):
    first, second = (make_pipeline(tiny, "logits=sample", "seed=0", "max_new_tokens=9") for _ in range(2))
    results = first.generate_all(["x", "x"])
    assert results[0].seed == 0
    assert results[0].token_ids != results[1].token_ids
    assert second.generate("x", seed=results[1].seed).token_ids == results[1].token_ids
    assert second.generate("x").token_ids == results[0].token_ids


def test_a_tiny_temperature_is_greedy(pipeline):
    assert pipeline.generate("x", logits={"temperature": 1e-45}).token_ids == pipeline.generate("x").token_ids


def test_the_chat_template_and_system_message_shape_the_prompt(pipeline):
    def prompt(*arguments, **fields):
        return pipeline.tokenizer.decode(pipeline.create_generation(*arguments, **fields).request.prompt)

    assert prompt("Hi", system="Be brief") == "<system>Be brief<user>Hi<assistant>"
    assert prompt(messages=[{"role": "system", "content": "Own"}], system="Run's") == "<system>Own<assistant>"
    assert prompt("Hi", chat_template=False) == "Hi"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": "x", "max_tokens": 3}, "unknown key max_tokens"),
        ({"prompt": "x", "logits": {"top_p": 2}}, "logits.top_p"),
        ({"prompt": "x", "token_ids": [1]}, "exactly one of"),
        ({"prompt": "x", "stop": ""}, "stop"),
        ({"prompt": "\udcff"}, "prompt"),
        ({"prompt": "", "chat_template": False}, "empty"),
        ({"prompt": "x" * 10**7}, "characters"),
        ({"token_ids": [259]}, "token_ids: 259"),
    ],
)
def test_a_bad_request_is_refused(pipeline, fields, named):
    with pytest.raises(UserError, match=named):
        pipeline.generate(**fields)


@pytest.mark.parametrize(("memory", "learns"), [("run", True), ("request", False)])
def test_recall_lasts_for_the_run_or_the_request(tiny, memory, learns):
    pipeline = make_pipeline(tiny, "tree=dynamic", f"drafter.memory={memory}", "max_new_tokens=60")
    first, second = (pipeline.generate(token_ids=random_tokens(9)).rounds for _ in range(2))
    assert second < first / 2 if learns else second == first
    pipeline.forget()
    assert pipeline.generate(token_ids=random_tokens(9)).rounds == first


def test_loading_works_inside_another_hydra_application(tiny):
    with hydra.initialize_config_dir(str(ROOT / "conf" / "model")):
        assert specpipe.load(f"model.path={tiny}", "mode=none").stages.drafter.name == "none"
        assert "135M" in hydra.compose("smollm2-135m").path


@pytest.mark.parametrize("prompts", ["Hello", {"prompt": "Hello"}, specpipe.Request(prompt="Hello")])
def test_generate_all_refuses_a_single_prompt(pipeline, prompts):
    with pytest.raises(UserError, match="takes a list of prompts"):
        pipeline.generate_all(prompts)
