import pytest
import torch
from torch.utils._pytree import tree_map_only

from specpipe_kernels.numba_ops.target import TARGET
from specpipe_kernels.tensors import (
    PAGE,
    Activation,
    Attention,
    Epilogue,
    Norm,
    Pages,
    Path,
    Recurrence,
    Rows,
    pack_mask,
)
from support import GPU, TUNED, backend

TOLERANCE = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 2e-5}
pytestmark = pytest.mark.parametrize(("name", "dtype"), [*TUNED, ("torch", "float32")])

LINEAR_CASES = {  # (epilogue, norm type, accumulate)
    "no_epilogue": (Epilogue(), "rms", False),
    "gated": (Epilogue(Activation.SILU, gated=True), "rms", False),
    "accumulate": (Epilogue(), None, True),
    "gelu_after_layer_norm": (Epilogue(Activation.GELU), "layer", False),
    "gated_int8": (Epilogue(Activation.SILU, gated=True), "rms", False),
    "softcap_blocks": (Epilogue(softcap=1.5, blocks=2), None, False),
}


def assert_close(out, expected, dtype):
    torch.testing.assert_close(out.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def make_int_tensor(ops, values):
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


def make_random_norm(ops, size, norm_type):
    return Norm(
        ops.convert_vector(torch.randn(size)),
        1e-5,
        ops.convert_vector(torch.randn(size)) if norm_type == "layer" else None,
    )


def compute_reference_norm(x, norm):
    x = x if norm.bias is None else x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight.cpu().double()
    return x if norm.bias is None else x + norm.bias.cpu().double()


@pytest.mark.parametrize("case", LINEAR_CASES)
@pytest.mark.parametrize(("outputs", "inputs", "has_bias"), [(64, 128, False), (38, 331, True), (2, 3, False)])
def test_linear_matches_float64_and_is_row_invariant(name, dtype, case, outputs, inputs, has_bias):
    torch.manual_seed(0)
    ops, (epilogue, norm_type, accumulate) = backend(name, dtype).model, LINEAR_CASES[case]
    weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(ops.dtype), torch.randn(outputs).to(ops.dtype)
    matrix, x = (
        ops.pack_weight(weight, bias if has_bias else None, epilogue, "int8" in case),
        torch.randn(37, epilogue.blocks * inputs) + 0.5,
    )
    norm = norm_type and make_random_norm(ops, inputs, norm_type)

    def run_linear(x):
        out = torch.ones(len(x), epilogue.blocks * matrix.outputs, device=ops.device)
        ops.linear(x.to(ops.device), matrix, out, norm, accumulate)
        return out

    is_rotated = "int8" in case and name == "numba"  # it quantizes rotated weights, and the activations too
    if "int8" in case and not is_rotated:
        scales = weight.float().abs().amax(1, keepdim=True) / 127
        weight = (weight.float() / scales).round() * scales
    x_float64 = compute_reference_norm(x.double(), norm) if norm else x.double()
    expected = (
        x_float64 @ torch.block_diag(*weight.double().chunk(epilogue.blocks)).T + bias.double() * has_bias + accumulate
    )
    if epilogue.gated:
        gate, up = expected.chunk(2, 1)
        expected = gate * gate.sigmoid() * up
    if epilogue.activation == Activation.GELU:
        expected = expected / 2 * (1 + ((2 / torch.pi) ** 0.5 * (expected + 0.044715 * expected**3)).tanh())
    out = run_linear(x)
    if is_rotated:  # rounding to 8 bits is about 0.8% of a typical value, for each of four factors
        assert (out.cpu() - expected).norm() < 0.025 * expected.norm()
    else:
        assert_close(
            out, epilogue.softcap * (expected / epilogue.softcap).tanh() if epilogue.softcap else expected, dtype
        )
    if name != "torch":
        for count in range(1, 15) if name == "numba" else (7,):
            assert torch.equal(run_linear(x[20 : 20 + count]), out[20 : 20 + count])


def test_split_k_linear_is_bitwise_equal_for_any_row_count(name, dtype):
    """Triton uses split-K for this shape, and a different tiling for each row count."""
    torch.manual_seed(0)
    ops, weight, x = backend(name, dtype).model, (torch.randn(20, 1100) / 33).bfloat16(), torch.randn(260, 1100)
    matrix, results = ops.pack_weight(weight, epilogue=Epilogue(Activation.SILU, gated=True)), []
    for count in 260, 70, 33, 17, 1:
        ops.linear(x[-count:].to(ops.device), matrix, out := torch.empty(count, 10, device=ops.device))
        results.append(out)
    gate, up = (x.double() @ weight.double().T).chunk(2, 1)
    assert_close(results[0], gate * gate.sigmoid() * up, dtype)
    assert name == "torch" or all(torch.equal(out, results[0][-len(out) :]) for out in results)


def test_int8_linear_handles_long_rows_outliers_zeros_and_nan(name, dtype):
    ops, inputs = backend(name, dtype).model, 30_000 if name == "numba" else 600
    x = torch.stack([torch.ones(inputs), torch.rand(inputs) / 100, torch.zeros(inputs), torch.ones(inputs)])
    x[1, 5], x[3, 77] = 300, torch.nan
    weight, out = torch.tensor([[1.0], [-1.0]]).expand(2, inputs) / 64, torch.empty(4, 2, device=ops.device)
    ops.linear(x.to(ops.device), ops.pack_weight(weight, int8=True), out)
    torch.testing.assert_close(out.cpu(), x @ weight.T, rtol=2e-2, atol=0, equal_nan=True)


def test_int8_linear_stays_accurate_with_an_activation_outlier(name, dtype):
    torch.manual_seed(0)
    ops, x, weight = backend(name, dtype).model, torch.randn(4, 640), torch.randn(32, 640) / 25
    x[:, 7], weight[:, 7], out = 100, 0, torch.empty(4, 32, device=ops.device)
    ops.linear(x.to(ops.device), ops.pack_weight(weight, int8=True), out)
    assert (out.cpu() - x @ weight.T).norm() < 0.05 * (x @ weight.T).norm()  # one scale per row would give 0.23


@pytest.mark.parametrize("norm_type", ["rms", "layer"])
def test_norm_accumulates_into_a_column_slice(name, dtype, norm_type):
    ops, x = backend(name, dtype).model, torch.randn(3, 43) + 2
    norm, out = make_random_norm(ops, 43, norm_type), torch.ones(3, 50, device=ops.device)
    ops.normalize(x.to(ops.device), norm, out[:, 2:45], accumulate=True)
    assert_close(out, torch.nn.functional.pad(compute_reference_norm(x.double(), norm), (2, 5)) + 1, "float32")


def test_embedding_reads_the_packed_matrix(name, dtype):
    ops = backend(name, dtype).model
    table, out = torch.randn(70, 21).to(ops.dtype), torch.empty(4, 21, device=ops.device)
    matrix, tokens = ops.pack_weight(table), make_int_tensor(ops, [69, 0, 33, -1])
    ops.embed(matrix, tokens, out)
    assert torch.equal(out.cpu(), table[[69, 0, 33, 0]].float())
    ops.embed(matrix, tokens, out, scale=4.0, accumulate=True)
    assert torch.equal(out.cpu(), 5 * table[[69, 0, 33, 0]].float())


@pytest.mark.parametrize("outlier_fraction", [0.001, 0.5])
def test_weight_packing_preserves_outliers_exactly(name, dtype, outlier_fraction):
    """A few outliers are listed separately from a packed 12-bit matrix; with many, the matrix stays in 16 bits."""
    torch.manual_seed(0)
    ops, weight = backend(name, dtype).model, torch.randn(70, 75) * 2.0 ** torch.randint(-3, 3, (70, 1))
    weight *= torch.where(torch.rand(70, 75) < outlier_fraction, 2.0 ** torch.randint(-22, -17, (70, 75)), 1)
    weight[3], weight[69, 74], weight[0, 0] = 0, 0, -(2.0**-20)
    weight = weight.to(ops.dtype)
    matrix, out = ops.pack_weight(weight), torch.empty(70, 75, device=ops.device)
    assert (matrix.outliers is not None) == (
        TARGET.packs_12_bit and (name, dtype, outlier_fraction) == ("numba", "bfloat16", 0.001)
    )
    ops.embed(matrix, make_int_tensor(ops, range(70)), out)
    assert torch.equal(out.cpu(), weight.float())
    for first, count in (0, 75), (0, 5), (62, 13):
        out = torch.empty(count, 70, device=ops.device)
        ops.linear(torch.eye(75, device=ops.device)[first : first + count], matrix, out)
        torch.testing.assert_close(out.cpu(), weight.T[first : first + count].float(), rtol=1e-6, atol=1e-10)
    x, out = torch.randn(40, 75, device=ops.device), torch.empty(43, 70, device=ops.device)
    ops.linear(x, matrix, out[:40])
    ops.linear(x[:3], matrix, out[40:])
    assert name == "torch" or torch.equal(out[:3], out[40:])


def make_root_paths(node_count):
    """Return each node's ancestors and itself, in a deep tree with many branches."""
    root_paths = [[0]]
    for node in range(1, node_count):
        root_paths.append([*root_paths[max(node - 1 - node % 3, 0)], node])
    return root_paths


def make_rows(ops, slot, start, row_count, root_paths=None):
    """Return prompt rows from position `start`, or the rows of a tree whose root is at `start`."""
    mask, positions = torch.zeros(row_count, 64, dtype=torch.bool), list(range(start, start + row_count))
    for node, root_path in enumerate(root_paths or ()):
        mask[node, root_path], positions[node] = True, start + len(root_path) - 1
    return Rows(
        None, make_int_tensor(ops, positions), make_int_tensor(ops, [slot] * row_count), pack_mask(mask).to(ops.device)
    )


def make_accepted_path(ops, nodes):
    """Return a path in which slot 1 accepts `nodes` and slot 0 is idle."""
    return Path(*make_int_tensor(ops, [[nodes, nodes]] * 2), make_int_tensor(ops, [0, len(nodes)]))


def compute_reference_attention(qkv, layer, heads, kv_heads):
    """Return the output of the last row of one sequence, in float64."""
    rope, rotary_dim = layer.rope[7 : 7 + len(qkv), None].cpu().double(), layer.rope.shape[1]
    query, key, value = qkv.double().view(len(qkv), heads + 2 * kv_heads, -1).split([heads, kv_heads, kv_heads], 1)
    if layer.head_norms:
        query, key = map(compute_reference_norm, (query, key), layer.head_norms)
    for part in (query, key) if rotary_dim else ():
        rotated_part = torch.complex(*part[..., :rotary_dim].chunk(2, -1)) * torch.complex(*rope.chunk(2, -1))
        part[..., :rotary_dim] = torch.cat([rotated_part.real, rotated_part.imag], -1)
    key, value = (part[-layer.window :].repeat_interleave(heads // kv_heads, 1) for part in (key, value))
    scores = (query[-1] * key).sum(-1) * layer.scale
    weights = (layer.softcap * (scores / layer.softcap).tanh() if layer.softcap else scores).softmax(0)
    return (weights[..., None] * value).sum(0).flatten()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rotary_dim", "options"),
    [
        (6, 2, 10, 10, {}),
        (1, 1, 80, 40, {"window": 50, "softcap": 2.0}),
        (14, 1, 32, 32, {"window": 5, "head_norms": True}),
        (1, 1, 7, 0, {}),
    ],
)
def test_tree_attention_across_a_page_boundary(name, dtype, heads, kv_heads, size, rotary_dim, options):
    """A node's output is bitwise equal to that of the same sequence in prefill, also after a commit."""
    if name == "triton" and dtype == "float16" and options and not GPU:
        pytest.skip("the interpreter is slow, and float32 covers this case")
    torch.manual_seed(1)
    ops, length, root_paths = backend(name, dtype).model, PAGE - 3, make_root_paths(40)
    angles = torch.rand(2 * PAGE, rotary_dim // 2) * 6
    rope = torch.cat([angles.cos(), angles.sin()], 1).to(ops.device)
    layer = Attention(size, 0.7 * size**-0.5, rope, make_int_tensor(ops, [7, 7]), **options)
    if layer.head_norms:
        layer = layer._replace(head_norms=(make_random_norm(ops, size, "rms"), make_random_norm(ops, size, "rms")))
    prompt, draft, next_input = (torch.randn(rows, (heads + 2 * kv_heads) * size) for rows in (length, 40, 1))
    pool = ops.allocate_pages(2, 6, kv_heads, size)
    pages = Pages(make_int_tensor(ops, [[4, 1], [2, 5]]), make_int_tensor(ops, [3, 0]))

    def run_attention(qkv, slot, start, root_paths=None):
        out = torch.empty(len(qkv), heads * size, device=ops.device)
        arguments = pool.get_layer(1), pages, make_rows(ops, slot, start, len(qkv), root_paths), out
        ops.store_kv(qkv.to(ops.device), layer, *arguments)
        ops.attend(layer, *arguments)
        return out

    assert_close(
        run_attention(prompt, 1, 0)[30], compute_reference_attention(prompt[:31], layer, heads, kv_heads), dtype
    )
    draft_output = run_attention(draft, 1, length, root_paths)
    for node, root_path in enumerate(root_paths):
        assert_close(
            draft_output[node],
            compute_reference_attention(torch.cat([prompt, draft[root_path]]), layer, heads, kv_heads),
            dtype,
        )

    path = root_paths[-1]
    ops.commit_path(pool, pages, make_int_tensor(ops, [0, length + 1]), make_accepted_path(ops, path), 0)
    next_output, sequence = (
        run_attention(next_input, 1, length + len(path)),
        torch.cat([prompt, draft[path], next_input]),
    )
    assert_close(next_output[0], compute_reference_attention(sequence, layer, heads, kv_heads), dtype)
    if name != "torch":
        assert torch.equal(run_attention(sequence, 0, 0)[length:], torch.cat([draft_output[path], next_output]))


@pytest.mark.parametrize(("length", "window"), [(2170, 0), (250, 70)])
def test_long_context_attention_batched_with_another_slot(name, dtype, length, window):
    """The tree crosses into the next split of the context, which in the long case already has a stripe."""
    if dtype == "float32" and name == "triton" and not GPU:
        pytest.skip("the interpreter is slow, and float16 has the tile that a GPU mostly runs")
    torch.manual_seed(3)
    ops, root_paths, columns = backend(name, dtype).model, [list(range(node + 1)) for node in range(8)], 35
    layer = Attention(
        8, 0.5, torch.zeros(columns * PAGE + 7, 0, device=ops.device), make_int_tensor(ops, [7, 7]), window
    )
    pool, sequence, other_sequence = (
        ops.allocate_pages(1, columns + 3, 1, 8),
        torch.randn(length + 8, 40),
        torch.randn(2, 40),
    )
    pages = Pages(
        make_int_tensor(ops, [[columns] * columns, list(range(columns))[::-1]]), make_int_tensor(ops, [36, 37])
    )
    keys = torch.cat([sequence[:length, 24:32], torch.zeros(-length % PAGE, 8)])

    def run_attention(qkv, *parts):
        rows = Rows(None, *(torch.cat(columns) for columns in list(zip(*parts, strict=True))[1:]))
        arguments = pool.get_layer(0), pages, rows, torch.empty(len(qkv), 24, device=ops.device)
        ops.store_kv(qkv.to(ops.device), layer, *arguments)
        ops.attend(layer, *arguments)
        return arguments[-1]

    if name == "triton":  # its interpreter would take a program for each row
        for part, start in zip(pool, (24, 32), strict=True):
            keys[:length] = sequence[:length, start : start + 8]
            part[0, pages.table[1, : len(keys) // PAGE], 0] = keys.view(-1, PAGE, 8).to(ops.device, ops.dtype)
    else:
        run_attention(sequence[:length], make_rows(ops, 1, 0, length))
    draft_output = run_attention(
        torch.cat([other_sequence, sequence[length:]]),
        make_rows(ops, 0, 0, 2),
        make_rows(ops, 1, length, 8, root_paths),
    )
    assert_close(draft_output[1], compute_reference_attention(other_sequence, layer, 3, 1), dtype)
    assert_close(draft_output[-1], compute_reference_attention(sequence, layer, 3, 1), dtype)
    if name != "torch":
        assert torch.equal(run_attention(sequence[length:], make_rows(ops, 1, length, 8)), draft_output[2:])


def compute_reference_recurrence(sequence, layer):
    """Return the last row's output in float64. A row of `sequence` is (input, two gate logits, output gate)."""
    x, input_gates, rate_gates, output_gates = sequence.double().unbind(1)
    kernel_size, bias, log_decay = (part.cpu().double() for part in layer)
    h, padded = 0, torch.cat([x.new_zeros(len(kernel_size) - 1, x.shape[1]), x])
    for t in range(len(x)):
        gated_input = input_gates[t].sigmoid() * (bias + (kernel_size * padded[t : t + len(kernel_size)]).sum(0))
        decay = (log_decay * rate_gates[t].sigmoid()).exp()
        h = decay * h + (1 - decay**2).sqrt() * gated_input if t else gated_input
    return h * output_gates[-1]


@pytest.mark.parametrize(("kernel_size", "width"), [(4, 261), (1, 5)])
def test_tree_scan_uses_each_nodes_ancestor_states(name, dtype, kernel_size, width):
    torch.manual_seed(2)
    ops, root_paths = backend(name, dtype).model, make_root_paths(35)
    layer = Recurrence(
        *(part.to(ops.device) for part in (torch.randn(kernel_size, width), torch.randn(width), -1 - torch.rand(width)))
    )
    prompt, draft, next_input = (torch.randn(rows, 4, width) for rows in (2, 35, 2))
    states = ops.allocate_states(2, 72, kernel_size, width).fill_(torch.nan)  # a new sequence reads none of it
    pages = Pages(make_int_tensor(ops, [[1], [0]]), make_int_tensor(ops, [37, 2]))

    def run_recurrence(sequence, slot, start, root_paths=None):
        parts, rows = (
            sequence.transpose(0, 1).contiguous().to(ops.device),
            make_rows(ops, slot, start, len(sequence), root_paths),
        )
        convolved = torch.empty_like(parts[0])
        ops.convolve(parts[0], layer, states[1], pages, rows, convolved)
        ops.scan(convolved, parts[1:3], layer, states[1], pages, rows, parts[3])
        return parts[3]

    assert_close(run_recurrence(prompt, 1, 0)[0], compute_reference_recurrence(prompt[:1], layer), "float32")
    draft_output = run_recurrence(draft, 1, 2, root_paths)
    for node, root_path in enumerate(root_paths):
        assert_close(
            draft_output[node], compute_reference_recurrence(torch.cat([prompt, draft[root_path]]), layer), "float32"
        )

    path = root_paths[-1]
    ops.commit_states(states, pages, make_accepted_path(ops, path), 0)
    next_output, sequence = run_recurrence(next_input, 1, 2 + len(path)), torch.cat([prompt, draft[path], next_input])
    assert_close(next_output[-1], compute_reference_recurrence(sequence, layer), "float32")
    if name != "torch":
        assert torch.equal(run_recurrence(sequence, 0, 0)[2:], torch.cat([draft_output[path], next_output]))


@pytest.mark.parametrize("width", [200, 64])
def test_fused_residual_norm_is_bitwise_equal_to_unfused_ops(name, dtype, width):
    torch.manual_seed(4)
    ops, x, residual = backend(name, dtype).model, torch.randn(70, 1100), torch.randn(70, width) * 30
    down, up = (torch.randn(shape).to(ops.dtype) / shape[1] ** 0.5 for shape in ((width, 1100), (10, width)))
    matrices, norm = (ops.pack_weight(down), ops.pack_weight(up)), make_random_norm(ops, width, "rms")

    def run_layer(row_count, next_norm):
        hidden, out = residual[:row_count].to(ops.device, copy=True), torch.empty(row_count, 10, device=ops.device)
        ops.linear_residual(x[:row_count].to(ops.device), matrices[0], hidden, next_norm)
        ops.linear(hidden, matrices[1], out, norm)
        return out

    fused = run_layer(70, norm)
    assert_close(fused, compute_reference_norm(residual + x.double() @ down.double().T, norm) @ up.double().T, dtype)
    if name != "torch":
        for next_norm in norm, None, make_random_norm(ops, width, "rms"):
            assert torch.equal(run_layer(3, next_norm), fused[:3])


@pytest.mark.parametrize(("rotary_dim", "has_norms"), [(64, False), (20, True)])
def test_fused_qkv_projection_is_bitwise_equal_to_linear_and_store_kv(name, dtype, rotary_dim, has_norms):
    """A head of 64 values is one tile, so Triton writes it from the matmul's epilogue."""
    torch.manual_seed(5)
    ops, angles = backend(name, dtype).model, torch.rand(2 * PAGE, rotary_dim // 2) * 6
    layer = Attention(64, 0.1, torch.cat([angles.cos(), angles.sin()], 1).to(ops.device), make_int_tensor(ops, [7, 3]))
    if has_norms:
        layer = layer._replace(head_norms=(make_random_norm(ops, 64, "rms"), make_random_norm(ops, 64, "rms")))
    matrix, norm = ops.pack_weight(torch.randn(256, 1030) / 32, torch.randn(256)), make_random_norm(ops, 1030, "rms")
    parts = make_rows(ops, 0, PAGE - 2, 4), make_rows(ops, 1, 9, 5, make_root_paths(5))
    rows = Rows(None, *(torch.cat(columns) for columns in list(zip(*parts, strict=True))[1:]))
    x, pages = (
        torch.randn(9, 1030, device=ops.device),
        Pages(make_int_tensor(ops, [[2, 0], [1, 1]]), make_int_tensor(ops, [3, 4])),
    )
    results = []
    for is_fused in True, False:
        pool, (qkv, queries) = ops.allocate_pages(1, 5, 1, 64), (x.new_empty(9, width) for width in (256, 128))
        if is_fused:
            ops.project_qkv(x, matrix, norm, qkv, layer, pool.get_layer(0), pages, rows, queries)
        else:
            ops.linear(x, matrix, qkv, norm)
            ops.store_kv(qkv, layer, pool.get_layer(0), pages, rows, queries)
        results.append((queries, *pool))
    assert all(torch.equal(*pair) and pair[0].any() for pair in zip(*results, strict=True))


@pytest.mark.parametrize("window", [0, 150])
def test_unsplit_attention_is_bitwise_equal_to_split_attention(name, dtype, window, monkeypatch):
    if name != "triton" or (dtype == "float32" and not GPU):
        pytest.skip("only Triton splits the context, and its interpreter is slow")
    torch.manual_seed(6)
    ops, length = backend(name, dtype).model, 2300
    layer = Attention(16, 0.3, torch.zeros(0, 0, device=ops.device), make_int_tensor(ops, [0, 0]), window)
    pool, columns = ops.allocate_pages(1, 40, 1, 16), list(range(38))
    for part in pool:
        part.normal_()
    pages = Pages(make_int_tensor(ops, [columns, columns[::-1]]), make_int_tensor(ops, [38, 39]))
    parts = (
        make_rows(ops, 0, 250, 9),
        make_rows(ops, 1, length, 3),
        make_rows(ops, 1, length + 3, 3, make_root_paths(3)),
    )
    rows = Rows(None, *(torch.cat(columns) for columns in list(zip(*parts, strict=True))[1:]))
    queries, results = torch.randn(15, 48, device=ops.device), []
    for program_count in 1, 1000:
        monkeypatch.setattr("specpipe_kernels.triton_ops.attention.MIN_UNSPLIT_PROGRAM_COUNT", program_count)
        ops.attend(layer, pool.get_layer(0), pages, rows, out := queries.clone())
        results.append(out)
    backend("torch", "float64").model.attend(
        *tree_map_only(torch.Tensor, torch.Tensor.cpu, (layer, pool.get_layer(0), pages, rows)),
        expected := queries.cpu().double(),
    )
    assert_close(results[0], expected, dtype)
    assert torch.equal(*results)
