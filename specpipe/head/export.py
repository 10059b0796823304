"""Exports a trained EAGLE-3 head in the original checkpoint format, which vLLM and SGLang load."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from ..core.files import replace_atomically, write_json
from ..model.info import ModelInfo
from .spec import HeadCheckpoint


def export_eagle3(head: HeadCheckpoint, target: ModelInfo, directory: Path) -> None:
    """The head uses the default auxiliary layers. The config omits their ids, which engines interpret differently."""
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in head.tensors.items()}
    ids, dtype = tensors.pop("token_map").long(), getattr(torch, target.spec.stored_dtype)
    tensors["lm_head.weight"] = target.read_vocab_matrix(target.output_name)[ids]
    tensors["embed_tokens.weight"] = target.read_vocab_matrix(target.embedding_name)
    tensors = {name: tensor.to(dtype, copy=True).contiguous() for name, tensor in tensors.items()}
    tensors["d2t"] = ids - torch.arange(len(ids))
    tensors["t2d"] = torch.zeros(target.spec.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    with replace_atomically(directory / "model.safetensors") as temporary_path:
        save_file(tensors, temporary_path, {"format": "pt"})
    # A Llama config has no sliding window, so it is stored as `trained_window`, which other engines ignore.
    config = dict(head.spec.transformer)
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "tie_word_embeddings": False}
    config |= {"draft_vocab_size": len(ids), "torch_dtype": target.spec.stored_dtype, "hidden_act": "silu"}
    config["trained_window"] = config.pop("sliding_window")
    write_json(directory / "config.json", config)
