"""A tokenizer from the disk cache gives the token ids and the text of transformers."""

import json
import os
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specpipe import UserError
from specpipe.core import disk_cache
from specpipe.model import chat
from specpipe.model.chat import Chat
from specpipe.model.loader.checkpoint import Checkpoint
from specpipe.model.tokenizer import Tokenizer
from support import ROOT, require_hub

SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
TEMPLATE = """{{ bos_token }}
{% set state = namespace(turn_count=0) %}
{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
    {% if not message.content %}{% continue %}{% endif %}
    {% set state.turn_count = state.turn_count + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
[INST {{ state.turn_count }}] {{ dict(text=message.content) | tojson }} {{ message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt and tools is none %}[{{ strftime_now('%Y') }}]{% endif %}"""
FRAGMENTS = [" ", "  ", "\n", "the", " model", "<s>", "</s>", "<|im_end|>", "<FILL_ME>", "▁", "é", "<b>&", "日本", "🙂"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=8).map("".join)
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "assistant"]), "content": TEXTS})
    | st.fixed_dictionaries({"role": st.just("user"), "content": TEXTS.map(lambda text: text.replace(">", "}"))}),
    min_size=1,
    max_size=4,
)
CASES = {
    "byte-level": ("byte-level", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "qwen": ("byte-level", {"tokenizer_class": "Qwen2Tokenizer", "split_special_tokens": True}),
    "llama": ("sentencepiece", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}),
    "legacy-llama": ("sentencepiece", {"tokenizer_class": "LlamaTokenizer", "add_eos_token": True, "legacy": True}),
    "gemma": ("sentencepiece", {"tokenizer_class": "GemmaTokenizer"}),
    "unigram": ("unigram", {}),
}


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPIPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SPECPIPE_CACHE_LIMIT_GB", raising=False)


def write_tokenizer(directory, kind, template=TEMPLATE, **settings):
    """Trained on the README. Its file enables truncation and padding, which `encode` must not apply."""
    models, trainers, special_tokens = tokenizers.models, tokenizers.trainers, [*SPECIAL_TOKENS.values()]
    options = {"vocab_size": 600, "special_tokens": special_tokens, "show_progress": False}
    if kind == "byte-level":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(), **options)
    else:
        is_unigram = kind == "unigram"
        backend = tokenizers.Tokenizer(models.Unigram() if is_unigram else models.BPE(byte_fallback=True))
        backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        trainer = (
            trainers.UnigramTrainer(unk_token="<unk>", initial_alphabet=[*"<>"], **options)
            if is_unigram
            else trainers.BpeTrainer(**options)
        )
    backend.train([str(ROOT / "README.md")], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **SPECIAL_TOKENS).save_pretrained(
        directory
    )
    backend.enable_truncation(3)
    backend.enable_padding(length=64)
    content = json.loads(backend.to_str())
    if kind == "sentencepiece":
        vocabulary = content["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    (directory / "tokenizer.json").write_text(json.dumps(content))
    path = directory / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    (directory / "config.json").write_text("{}")
    return directory


def load_tokenizer(path):
    return Tokenizer(Checkpoint(str(path)))


def load_cached_tokenizer(path):
    load_tokenizer(path)
    return load_tokenizer(path)


def has_loaded_transformers(tokenizer):
    return "reference" in vars(tokenizer)


def compare_with_transformers(tokenizer, reference):
    @given(TEXTS, MESSAGES)
    def compare_outputs(text, messages):
        assert tokenizer.encode_fragment(text) == reference.encode(text, add_special_tokens=False)
        assert tokenizer.encode_raw_prompt(text) == reference.encode(text)
        expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert tokenizer.encode_chat(Chat(messages), 4096) == expected
        expected_text = reference.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert tokenizer.decode(expected) == expected_text

    compare_outputs()
    assert tokenizer.get_vocab() == reference.get_vocab()


@pytest.mark.parametrize("case", CASES)
def test_a_cached_tokenizer_matches_transformers(tmp_path, case):
    kind, settings = CASES[case]
    tokenizer = load_cached_tokenizer(directory := write_tokenizer(tmp_path / "model", kind, **settings))
    compare_with_transformers(tokenizer, AutoTokenizer.from_pretrained(directory))
    assert not has_loaded_transformers(tokenizer)


@pytest.mark.slow
def test_the_default_models_tokenizer_matches_transformers():
    tokenizer = load_cached_tokenizer(name := require_hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    compare_with_transformers(tokenizer, AutoTokenizer.from_pretrained(name))
    assert not has_loaded_transformers(tokenizer)


@pytest.mark.parametrize("case", CASES)
def test_a_control_token_in_a_users_message_is_encoded_as_text(tmp_path, case):
    kind, settings = CASES[case]
    directory = write_tokenizer(tmp_path / "model", kind, "{{ messages[0].content }}</s>", **settings)
    tokenizer, reference = load_tokenizer(directory), AutoTokenizer.from_pretrained(directory)
    text = "the <s> model</s></s><<s>"
    token_ids = tokenizer.encode_chat(Chat([{"role": "user", "content": text}]), 4096)
    assert reference.bos_token_id not in token_ids
    assert reference.eos_token_id not in token_ids[:-1]
    assert (token_ids[-1] == reference.eos_token_id) != reference.split_special_tokens
    assert reference.decode(token_ids).strip() == f"{text}</s>"


def test_a_class_with_its_own_encoding_falls_back_to_transformers(tmp_path):
    directory = write_tokenizer(tmp_path / "model", "sentencepiece", tokenizer_class="CodeLlamaTokenizer")
    reference, text = AutoTokenizer.from_pretrained(directory), "the <FILL_ME> model"
    encoded = load_cached_tokenizer(directory).encode_raw_prompt(text)
    assert encoded == reference.encode(text)
    assert reference.suffix_id in encoded


def test_a_template_that_renders_differently_falls_back_to_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "render_chat", lambda *_: "different")
    directory = write_tokenizer(tmp_path / "model", "byte-level")
    compare_with_transformers(load_cached_tokenizer(directory), AutoTokenizer.from_pretrained(directory))


def test_the_default_of_several_templates_is_used(tmp_path):
    directory = write_tokenizer(tmp_path / "model", "byte-level", {"tool_use": "tools", "default": TEMPLATE})
    compare_with_transformers(tokenizer := load_cached_tokenizer(directory), AutoTokenizer.from_pretrained(directory))
    assert not has_loaded_transformers(tokenizer)


@pytest.mark.parametrize(
    ("statement", "expected_reason"),
    [
        ("{{ raise_exception('no tools here') }}", "no tools here"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.update(messages[0], role='user') }}", "update"),
    ],
)
def test_a_template_error_is_a_user_error(tmp_path, statement, expected_reason):
    template = "{% if messages[0].role == 'tool' %}" + statement + "{% endif %}text"
    tokenizer = load_cached_tokenizer(write_tokenizer(tmp_path / "model", "byte-level", template))
    with pytest.raises(UserError, match=f"the chat template rejected these messages: .*{expected_reason}"):
        tokenizer.encode_chat(Chat([{"role": "tool", "content": "a"}]), 4096)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("chat_template.jinja", "<assistant>", "<ASSISTANT>"),
        ("tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true '),
        ("tokenizer_config.json", "<end>", "stant"),
    ],
)
def test_a_file_rewritten_with_the_same_size_and_mtime_takes_effect(tiny, tmp_path, name, old, new):
    directory, messages = shutil.copytree(tiny, tmp_path / "model"), [{"role": "user", "content": "Why?"}]
    original, status = load_tokenizer(directory).encode_chat(Chat(messages), 4096), (path := directory / name).stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    expected = AutoTokenizer.from_pretrained(directory).apply_chat_template(messages, add_generation_prompt=True)
    assert load_tokenizer(directory).encode_chat(Chat(messages), 4096) == expected["input_ids"] != original


@pytest.mark.parametrize("library", ["transformers", "tokenizers", "jinja2"])
def test_another_library_version_is_a_miss(tiny, monkeypatch, library):
    assert not has_loaded_transformers(load_cached_tokenizer(tiny))
    get_version = disk_cache.get_library_version
    monkeypatch.setattr(disk_cache, "get_library_version", lambda name: "0" if name == library else get_version(name))
    assert has_loaded_transformers(load_tokenizer(tiny))
