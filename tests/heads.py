"""Random heads in the published layouts, and their forward passes in plain float64 torch, written from the formulas.

A reference takes the target's hidden states for the text before the root, the text with its root, and a path
of draft tokens. It returns the probabilities of the next token, over the target's vocabulary.
"""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specpipe.core.draft import HostTree
from support import VOCABULARY as V

D, LAYER_COUNT, EPS, THETA = 60, 7, 1e-5, 300.0
HEADS, KV_HEADS, HEAD_SIZE, MLP, DRAFT_VOCABULARY = 4, 2, 12, 40, 100
LLAMA = {"model_type": "llama", "hidden_size": D, "intermediate_size": MLP, "num_hidden_layers": 1, "vocab_size": V}
LLAMA |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE}
LLAMA |= {"rms_norm_eps": EPS, "rope_theta": THETA}
DRAFT_TOKEN_IDS = torch.randperm(V, generator=torch.Generator().manual_seed(0))[:DRAFT_VOCABULARY].sort().values


class Target:
    def __init__(self, directory):
        self.directory, self.model = directory, AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float64)
        self.embedding, self.output = self.model.get_input_embeddings().weight.data, self.model.lm_head.weight.data

    def compute_hidden_states(self, tokens):
        """[layers + 1, positions, D]; the last is after the final norm."""
        with torch.no_grad():
            return torch.cat(self.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states)


def create_matrix(outputs, inputs):
    return torch.randn(outputs, inputs) * 1.5 * inputs**-0.5


def create_norm_weight(size=D):
    return 1 + 0.3 * torch.randn(size)


def create_linear(name, outputs, inputs, biased=False):
    return {f"{name}.weight": create_matrix(outputs, inputs)} | (
        {f"{name}.bias": torch.randn(outputs)} if biased else {}
    )


def create_layer(prefix, inputs=D, norm=True, head_norms=False, qkv_bias=False):
    tensors = create_linear(f"{prefix}.self_attn.o_proj", D, HEADS * HEAD_SIZE) | create_linear(
        f"{prefix}.mlp.down_proj", D, MLP
    )
    for name, heads in ("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS):
        tensors |= create_linear(f"{prefix}.self_attn.{name}_proj", heads * HEAD_SIZE, inputs, qkv_bias)
    tensors |= create_linear(f"{prefix}.mlp.gate_proj", MLP, D) | create_linear(f"{prefix}.mlp.up_proj", MLP, D)
    tensors |= {
        f"{prefix}.{name}_layernorm.weight": create_norm_weight() for name in ["post_attention", "input"][: 1 + norm]
    }
    return tensors | {
        f"{prefix}.self_attn.{name}_norm.weight": create_norm_weight(HEAD_SIZE) for name in "qk" * head_norms
    }


def create_reduced_output():
    tensors = {
        "d2t": DRAFT_TOKEN_IDS - torch.arange(DRAFT_VOCABULARY),
        "t2d": torch.zeros(V, dtype=torch.bool).index_fill(0, DRAFT_TOKEN_IDS, True),
    }
    return tensors | create_linear("lm_head", DRAFT_VOCABULARY, D)


class Weights:
    def __init__(self, tensors):
        self.tensors = {name: tensor.double() for name, tensor in tensors.items()}

    def has_weight(self, name):
        return f"{name}.weight" in self.tensors

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def normalize(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * self.tensors[f"{name}.weight"]

    def project_heads(self, prefix, name, x, first=0):
        x = self.linear(f"{prefix}.self_attn.{name}_proj", x).view(len(x), -1, HEAD_SIZE)
        if self.has_weight(f"{prefix}.self_attn.{name}_norm"):
            x = self.normalize(f"{prefix}.self_attn.{name}_norm", x)
        if name != "v":
            angles = (first + torch.arange(len(x)))[:, None] * THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
            rotated = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
            x = torch.cat([rotated.real, rotated.imag], -1)
        return x.repeat_interleave(HEADS // x.shape[1], 1).transpose(0, 1)

    def run_layer(self, prefix, residual, x, context=None, causal=True, window=10**6):
        """The rows of `x` follow those of `context`, which only supply keys and values."""
        key_inputs = x if context is None else torch.cat([context, x])
        first = len(key_inputs) - len(x)
        scores = (
            self.project_heads(prefix, "q", x, first) @ self.project_heads(prefix, "k", key_inputs).mT / HEAD_SIZE**0.5
        )
        distances = first + torch.arange(len(x))[:, None] - torch.arange(len(key_inputs))
        scores = scores.masked_fill((distances < 0) & causal | (distances >= window), -torch.inf)
        attn_output = (scores.softmax(2) @ self.project_heads(prefix, "v", key_inputs)).transpose(0, 1).flatten(1)
        a = residual + self.linear(f"{prefix}.self_attn.o_proj", attn_output)
        y = self.normalize(f"{prefix}.post_attention_layernorm", a)
        gated = F.silu(self.linear(f"{prefix}.mlp.gate_proj", y)) * self.linear(f"{prefix}.mlp.up_proj", y)
        return a + self.linear(f"{prefix}.mlp.down_proj", gated)


def compute_target_probs(logits):
    probs = logits.softmax(0)
    return probs if len(probs) == V else probs.new_zeros(V).index_copy(0, DRAFT_TOKEN_IDS, probs)


def create_medusa(target, layout):
    config, file, prefix = {"medusa_num_heads": 2, "medusa_num_layers": 2}, "medusa_lm_head.pt", ""
    block_name, output_name, blocks = "{k}.{j}.linear", "{k}.2", 2
    if layout == "heads_only":
        config, file, output_name = config | {"version": "2"}, "medusa_lm_head.safetensors", None
    elif layout == "with_its_target":
        file, prefix = "model.safetensors", "medusa_head."
    elif layout == "vllm":
        config, file, blocks = (
            {"num_heads": 3, "num_hidden_layers": 1, "truncated_vocab_size": DRAFT_VOCABULARY},
            "model.safetensors",
            1,
        )
        block_name, output_name = "blocks.{k}.layers.{j}", "lm_heads.{k}"
    tensors = (
        load_file(target.directory / file) if prefix else {"token_map": DRAFT_TOKEN_IDS} if layout == "vllm" else {}
    )
    for k in range(3):
        for j in range(blocks):
            tensors |= create_linear(prefix + block_name.format(k=k, j=j), D, D, biased=layout != "vllm")
        tensors |= create_linear(prefix + output_name.format(k=k), V, D) if output_name else {}
    weights = Weights(tensors)

    def compute_reference_probs(states, text, path):
        z, k = states[-1, -1], len(path)
        for j in range(blocks):
            z = z + F.silu(weights.linear(prefix + block_name.format(k=k, j=j), z))
        logits = weights.linear(prefix + output_name.format(k=k), z) if output_name else target.output @ z
        return compute_target_probs(logits[DRAFT_TOKEN_IDS] if layout == "vllm" else logits)

    return config, file, tensors, compute_reference_probs


def create_redrafter(target, layout):
    rnn, width = (True, 2 * D) if layout == "rnn" else (False, 50)
    config = {"model_type": "recurrent_drafting_drafter", "vocab_size": V, "hidden_size": D, "exit_dim": width}
    tensors = create_linear("lm_head.2", V, width) | create_linear("lm_head.0.linear", width, width, True)
    tensors |= create_linear("lm_head.1.linear", width, width, True)
    tensors |= (
        create_linear("rnn_w", D, D) | create_linear("rnn_u", D, D, True)
        if rnn
        else create_linear("input_proj", width, 2 * D, True)
    )
    weights = Weights(tensors)

    def compute_reference_probs(states, text, path):
        s = torch.zeros(D).double()
        for token in target.embedding[[text[-1], *path]]:
            s = F.silu(weights.linear("rnn_w", token) + weights.linear("rnn_u", s)) if rnn else s + token
        z = torch.cat([states[-1, -1], s])
        z = z if rnn else weights.linear("input_proj", z)
        for j in range(2):
            z = z + F.silu(weights.linear(f"lm_head.{j}.linear", z))
        return compute_target_probs(weights.linear("lm_head.2", z))

    return config | {"num_draft_layers": 2, "rnn": rnn}, "model.safetensors", tensors, compute_reference_probs


def create_eagle1(target, layout):
    is_qwen = layout == "qwen2"
    config = LLAMA | ({"model_type": "qwen2", "qkv_bias": True, "bias": False} if is_qwen else {})
    tensors = create_linear("fc", D, 2 * D, biased=not is_qwen) | create_layer("layers.0", norm=False, qkv_bias=is_qwen)
    tensors["fc.weight"] *= 0.3  # nothing normalizes this head's state
    tensors |= {} if is_qwen else {"embed_tokens.weight": target.embedding.float()}
    weights = Weights(tensors)

    def compute_reference_probs(states, text, path):
        inputs = states[-1]
        for end in range(len(path) + 1):
            u = weights.linear("fc", torch.cat([target.embedding[[*text[1:], *path[:end]]], inputs], 1))
            inputs = torch.cat([inputs, weights.run_layer("layers.0", u, u)[-1:]])
        return compute_target_probs(target.output @ inputs[-1])

    return config, "pytorch_model.bin", tensors, compute_reference_probs


def create_eagle3(target, layout):
    is_speculators, first = layout.startswith("speculators"), "layers.0" if layout.startswith("spec") else "midlayer"
    aux_layers, config = [2, LAYER_COUNT // 2, LAYER_COUNT - 3], LLAMA | {"draft_vocab_size": DRAFT_VOCABULARY}
    flags = {"speculators": ["norm_before_residual", "norm_before_fc", "norm_output"], "speculators_qwen3": ["fc_norm"]}
    flags = flags.get(layout, [])
    tensors = (
        create_linear("fc", D, 3 * D)
        | create_layer(first, 2 * D, head_norms="qwen3" in layout)
        | create_reduced_output()
    )
    tensors |= {f"{first}.hidden_norm.weight": create_norm_weight(), "norm.weight": create_norm_weight()}
    if layout == "specforge":
        aux_layers, config = [1, 4, 6], config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 5]}}
    if is_speculators:
        layers = LLAMA | ({"model_type": "qwen3", "num_hidden_layers": 2} if "qwen3" in layout else {})
        aux_layers, config = [5, 0, 3], dict.fromkeys(flags, True) | {"speculators_model_type": "eagle3"}
        config |= {
            "transformer_layer_config": layers,
            "draft_vocab_size": DRAFT_VOCABULARY,
            "eagle_aux_hidden_state_layer_ids": aux_layers,
        }
        tensors |= {"embed_tokens.weight": torch.randn(V, D)}
        tensors |= (
            {f"fc_norm.{aux_layer}.weight": create_norm_weight() for aux_layer in range(3)}
            if "qwen3" in layout
            else {"input_norm.weight": create_norm_weight(3 * D)}
        )
        tensors |= create_layer("layers.1", head_norms=True) if "qwen3" in layout else {}
    weights = Weights(tensors)
    embedding = weights.tensors.get("embed_tokens.weight", target.embedding)

    def compute_reference_probs(states, text, path):
        parts = [
            weights.normalize(f"fc_norm.{i}", states[aux_layer]) if "fc_norm" in flags else states[aux_layer]
            for i, aux_layer in enumerate(aux_layers)
        ]
        features = torch.cat(parts, 1)
        h = weights.linear("fc", weights.normalize("input_norm", features) if "norm_before_fc" in flags else features)
        for end in range(len(path) + 1):
            normed = weights.normalize(f"{first}.hidden_norm", h)
            x = torch.cat(
                [weights.normalize(f"{first}.input_layernorm", embedding[[*text[1:], *path[:end]]]), normed], 1
            )
            g = weights.run_layer(first, normed if "norm_before_residual" in flags else h, x)
            if weights.has_weight("layers.1.input_layernorm"):
                g = weights.run_layer("layers.1", g, weights.normalize("layers.1.input_layernorm", g))
            h = torch.cat([h, weights.normalize("norm", g[-1:]) if "norm_output" in flags else g[-1:]])
        return compute_target_probs(weights.linear("lm_head", weights.normalize("norm", g[-1])))

    return config, "model.safetensors", tensors, compute_reference_probs


def create_dflash(target, layout):
    layers, aux_layers, block_size, mask = LLAMA | {"model_type": "qwen3", "num_hidden_layers": 2}, [2, 5], 5, 17
    tensors = create_linear("fc", D, 2 * D) | {
        "hidden_norm.weight": create_norm_weight(),
        "norm.weight": create_norm_weight(),
    }
    tensors |= create_layer("layers.0", head_norms=True) | create_layer("layers.1", head_norms=True)
    config = layers | {
        "architectures": ["DFlashDraftModel"],
        "num_target_layers": LAYER_COUNT,
        "block_size": block_size,
    }
    config |= {"dflash_config": {"mask_token_id": mask, "target_layer_ids": [1, 4]}}
    if is_speculators := layout == "speculators":
        layers |= {
            "use_sliding_window": True,
            "sliding_window": 9,
            "layer_types": ["sliding_attention", "full_attention"],
        }
        config = {
            "speculators_model_type": "dflash",
            "transformer_layer_config": layers,
            "draft_vocab_size": DRAFT_VOCABULARY,
        }
        config |= {
            "aux_hidden_state_layer_ids": aux_layers,
            "block_size": block_size,
            "mask_token_id": mask,
            "sample_from_anchor": True,
        }
        tensors |= create_reduced_output()
    weights = Weights(tensors)

    def compute_reference_probs(states, text, path):
        context = weights.normalize("hidden_norm", weights.linear("fc", torch.cat(list(states[aux_layers]), 1)))
        z = target.embedding[[text[-1], *[mask] * (block_size - 1)]]
        for index in range(2):
            sliding = {"window": 9} if is_speculators and not index else {"causal": False}
            z = weights.run_layer(
                f"layers.{index}", z, weights.normalize(f"layers.{index}.input_layernorm", z), context, **sliding
            )
        z = weights.normalize("norm", z[len(path) + (not is_speculators)])
        return compute_target_probs(weights.linear("lm_head", z) if is_speculators else target.output @ z)

    return config, "model.safetensors", tensors, compute_reference_probs


LAYOUTS = {
    **{f"medusa-{name}": create_medusa for name in ("original", "heads_only", "with_its_target", "vllm")},
    **{f"redrafter-{name}": create_redrafter for name in ("rnn", "summed")},
    **{f"eagle-{name}": create_eagle1 for name in ("first", "qwen2")},
    **{f"eagle-{name}": create_eagle3 for name in ("third", "specforge", "speculators", "speculators_qwen3")},
    **{f"dflash-{name}": create_dflash for name in ("original", "speculators")},
}


def write_head(directory, target, case, change=lambda config, tensors: None):
    """Return the overrides that select the head, and its reference. `change` may edit the config and tensors."""
    torch.manual_seed(0)
    mode, layout = case.split("-")
    config, file, tensors, reference = LAYOUTS[case](target, layout)
    config = json.loads(json.dumps(config))
    change(config, tensors)
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith("safetensors") else torch.save)(tensors, directory / file)
    return [f"mode={mode}", f"drafter.path={directory}"], reference


def get_draft_head(pipeline):
    drafter = pipeline.stages.drafter
    return (getattr(drafter, "neural_drafter", None) or drafter).draft_head


def record_candidates(pipeline):
    """Return a list that receives (text, path, tokens, probabilities) for every node that the head expands."""
    head, records = get_draft_head(pipeline), []
    offer = head.offer

    def record_level(tree, level, depth, rank_count):
        candidates, host_tree = offer(tree, level, depth, rank_count), HostTree(tree, level.stop)
        for slot in head.batch.requests:
            for node in host_tree.list_used_nodes(slot, range(level.start, level.stop)):
                tokens, probs = (part[slot, node - level.start].cpu().clone() for part in candidates)
                records.append((tuple(head.batch.texts[slot]), host_tree.get_path(slot, node), tokens, probs))
        return candidates

    head.offer = record_level
    return records
