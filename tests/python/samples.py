"""Arguments for each public overload. A sample is made on the CPU, and moved by `on`."""

import itertools

import torch
from torch.utils._pytree import tree_map_only

ops = torch.ops.offgrid


def overload_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(ops, packet), overload or "default")


def values(*sizes):
    return torch.randn(sizes).requires_grad_()


def ints(*numbers):
    return torch.tensor(numbers)


def on(device, arguments):
    def move(tensor):
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, move, arguments)


def scatter_samples():
    index, ordered, indptr = ints(3, 0, 0, 1, 3, 3), ints(0, 0, 1, 3, 3, 3), ints(0, 2, 3, 3, 6)
    plan = ops.index_plan(index, 5)
    yield "index_plan", (index, 5)
    for overload, keys in [("", index), (".plan", plan)]:
        for name in ["sum", "add", "mean", "mul", "div", "min", "max", "logsumexp"]:
            yield f"scatter_{name}{overload}", (values(6, 3), keys, 0, None, 5)
        yield f"scatter{overload}", (values(6, 3), keys, 0, None, 5, "max")
        for name in ["softmax", "log_softmax", "std"]:
            yield f"scatter_{name}{overload}", (values(6, 3), keys, 0, 5)
        yield f"gather_groups{overload}", (values(5, 3), keys, 0)
        yield f"index_backward{overload}", (values(5, 3), keys, torch.randint(7, (5, 3)), 0)
    for name in ["sum_", "mean_", "min_", "max_", ""]:
        yield f"segment_{name}coo", (values(6, 3), ordered, None, 5)
        yield f"segment_{name}csr", (values(6, 3), indptr)
    yield "gather_coo", (values(5, 3), ordered)
    yield "gather_csr", (values(4, 3), indptr, None, 6)
    yield "expand_indptr", (indptr, None, None, 6)
    yield "indptr_edge_ids", (indptr, torch.int32, ints(1, 2, 3, 4), 6)
    yield "index_to_indptr", (ordered, 5)
    # Sizes that come from the data, an `out`, and indices that vary along several axes or repeat.
    yield "scatter_max", (values(6, 3), index, 0)
    yield "scatter_softmax", (values(6, 3), index, 0)
    yield "index_plan", (index,)
    yield "gather_csr", (values(4, 3), indptr)
    yield "expand_indptr", (indptr,)
    yield "scatter_sum", (torch.randn(6, 3), index, 0, torch.randn(5, 3))
    yield "scatter_max", (values(2, 6, 3), torch.randint(4, (2, 6)), 1, None, 4)
    yield "scatter_mean", (values(6, 3), index[:, None].expand(6, 3), 0, None, 4)
    yield "segment_min_csr", (values(2, 6, 3), torch.stack([indptr, indptr.clamp(1, 5)]))


def graph_samples():
    edge_index = torch.randint(5, (2, 11))
    yield "graph_plan", (edge_index, 5)
    for overload, edges in [("", edge_index), (".plan", ops.graph_plan(edge_index, 5))]:
        yield f"gather_reduce{overload}", (values(5, 3), edges, values(11), "mean")
        yield f"gather_min{overload}", (values(5, 3), edges)
        yield f"gather_max{overload}", (values(5, 2, 3), edges, values(11, 2))
        scores = (values(5, 2), values(5, 2), values(11, 2))
        yield f"gather_attention{overload}", (values(5, 2, 3), edges, *scores)
        yield f"normalize_edges{overload}", (torch.rand(11).add(1).requires_grad_(), edges, 5)
    yield "gather_reduce", (values(5, 3), edge_index, None, "sum", 7)


def layers(channels, statistics):
    widths = [channels, 6, 4]
    weights = [values(out, inputs) for inputs, out in itertools.pairwise(widths)]
    gammas, betas = ([values(out) for out in widths[1:]] for _ in range(2))
    means, variances = ([torch.rand(out) + 0.5 for out in widths[1:]] for _ in range(2))
    return weights, gammas, betas, means, variances, statistics


def geometry_samples():
    x, sets = torch.rand(9, 3), ints(0, 0, 0, 0, 1, 1, 1, 1, 1)
    yield "radius_graph", (x, 0.7, sets)
    yield "knn_graph", (torch.rand(9, 5), 2, sets)
    yield "radius", (x, torch.rand(4, 3), 0.7)
    yield "knn.edges", (x, torch.rand(4, 3), 2)
    cell = torch.eye(3).repeat(2, 1, 1)
    yield "neighbor_list", (x, 0.6, cell, None, sets)
    yield "neighbor_list.plan", (x, 0.6, 90, cell, None, sets)
    yield "radial_basis", (values(11), values(4), values(4), 2.0)
    yield "cell_volumes", (values(2, 3, 3),)
    edge_index = torch.randint(9, (2, 11))
    shifts = torch.randint(-1, 2, (11, 3))
    for overload, edges in [("", edge_index), (".plan", ops.graph_plan(edge_index, 9))]:
        yield f"edge_vectors{overload}", (values(9, 3), edges, shifts, values(2, 3, 3), sets)
        yield f"edge_lengths{overload}", (values(11, 3), edges, 9)
        heads, rows, features = (values(9, 2, 3), values(9, 2, 3)), values(9, 8), values(11, 4)
        yield f"edge_dot{overload}", (*heads, edges)
        yield f"add_edge_ends{overload}", (values(11, 8), rows, values(9, 8), edges)
        yield f"additive_scores{overload}", (*heads, values(2, 3), edges, features, values(6, 4))
        yield f"gather_dot_attention{overload}", (*heads, values(9, 2, 3), edges)
        yield f"gather_additive_attention{overload}", (*heads, values(2, 3), edges)
        yield f"tabulated_filter_conv{overload}", (rows, values(11), values(7, 8), edges)
        yield f"gather_relu_sum{overload}", (rows, features, edges, values(8, 4))
        yield f"filter_conv{overload}", (rows, features, values(8, 4), edges)
        vectors = (values(9, 5, 2), features, values(6, 4), values(11, 3))
        yield f"equivariant_filter_conv{overload}", (*vectors, edges)


def point_samples():
    xyz, centres, slots = values(2, 9, 3), values(2, 4, 3), torch.randint(9, (2, 4, 5))
    stack = (values(12, 3), ints(7, 5), values(6, 3), ints(2, 4))
    stack_slots = torch.randint(5, (6, 4))
    triple, stack_triple = torch.randint(9, (2, 7, 3)), torch.randint(9, (7, 3))
    yield "farthest_point_sample", (xyz, 4)
    yield "stack_farthest_point_sample", (*stack[:2], [3, 2])
    yield "farthest_point_sample.holes", (xyz, 4, ints(1, 2), True)
    yield "stack_farthest_point_sample.holes", (*stack[:2], [3], None, True)
    yield "ball_query", (1.5, 4, xyz, centres)
    yield "stack_ball_query", (1.5, 4, *stack)
    yield "knn", (4, xyz, centres)
    yield "stack_knn", (4, *stack)
    yield "three_nn", (xyz, centres)
    yield "stack_three_nn", stack
    yield "gather_points", (values(2, 6, 9), torch.randint(9, (2, 4)))
    yield "stack_gather_points", (values(9, 6), torch.randint(9, (4,)))
    yield "group_points", (values(2, 6, 9), slots)
    yield "stack_group_points", (values(12, 7), stack[1], stack_slots, stack[3])
    yield "three_interpolate", (values(2, 6, 9), triple, values(2, 7, 3))
    yield "stack_three_interpolate", (values(9, 6), stack_triple, values(7, 3))
    for statistics in ["batch", "running"]:
        yield "apply_mlp", (values(3, 7, 5), *layers(5, statistics))
        yield "grouped_mlp", (xyz, centres, values(2, 2, 9), slots, *layers(5, statistics))
    yield "pooled_mlp", (values(3, 7, 5), *layers(5, "none"))
    wide = (values(12, 20), stack_slots, *layers(23, "batch"), 0.1, 1e-5, "mean")
    yield "stack_grouped_mlp", (*stack, *wide)
    inputs = (values(2, 6, 9), triple, torch.rand(2, 7, 3), values(2, 5, 7))
    coordinates = (torch.randn(2, 7, 3), torch.randn(2, 9, 3))
    yield "interpolated_mlp", (*inputs, *layers(11, "batch"), 0.1, 1e-5, *coordinates)
    # Weights that want gradients take the path that is not fused.
    inputs = (values(9, 6), stack_triple, values(7, 3), None)
    yield "stack_interpolated_mlp", (*inputs, *layers(6, "running"))


def sphere_samples():
    plan = ([2], "morlet", "nodal", "equiangular", "lobatto", 1.0)
    last = torch.randn(2, 6, 5, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    yield "disco_conv", (values(2, 6, 5, 8), values(4, 3, 4), values(4), [3, 4], *plan)
    yield "disco_conv", (last, values(4, 6, 4), None, [5, 8], *plan)
    yield "disco_conv_transpose", (values(2, 6, 3, 4), values(2, 6, 4), None, [5, 8], *plan)
    yield "disco_contract.plan", (values(2, 3, 5, 8), [3, 4], *plan)
    yield "disco_contract_transpose.plan", (values(2, 3, 4, 3, 4), [5, 8], *plan)
    psi = (ints(0, 2, 3), ints(0, 0, 1), ints(1, 1, 0), ints(2, 11, 5), torch.randn(3), 2)
    yield "disco_contract", (values(2, 5, 3, 4), *psi, 2, 2)
    yield "disco_contract_transpose", (values(3, 5, 2, 2, 2), *psi, 3, 4)
    for mode in ["bilinear", "bilinear-spherical"]:
        yield "resample_s2", (values(2, 5, 8), [7, 12], "legendre-gauss", "equiangular", mode)
    yield "quadrature_s2", (values(2, 5, 8), "lobatto", True)
    yield "sht", (values(2, 5, 8),)
    yield "inverse_sht", (values(2, 4, 4, 2), [4, 7], None, None, "legendre-gauss", "schmidt")
    yield "vector_sht", (values(3, 2, 6, 8), 3, 3, "cell-centred")
    yield "inverse_vector_sht", (values(2, 3, 3, 2), [5, 8])
    yield "pointwise_crps", (values(2, 4, 5), values(2, 5), 0.5)
    heads = (values(2, 3, 4, 2, 5), values(2, 5, 8, 2, 5), values(2, 5, 8, 2, 8))
    yield "neighborhood_attention_s2", (*heads, "lobatto")


def attention_samples():
    query, key, value = values(2, 4, 70, 12), values(2, 2, 40, 12), values(2, 2, 40, 16)
    blocks, is_real = torch.rand(1, 4, 3, 2) < 0.7, (torch.rand(2, 40) < 0.8).long()
    blocks[..., 0] = True
    yield "block_layout", (blocks,)
    yield "block_sparse_attention", (query, key, value, blocks, is_real)
    heads_last = torch.randn(2, 70, 4, 12).transpose(1, 2).requires_grad_()
    yield "block_sparse_attention.plan", (heads_last, key, value, ops.block_layout(blocks))
    strided = torch.randn(2, 70, 16, 4).permute(0, 3, 1, 2)
    yield "block_sparse_attention", (strided, strided, strided, blocks.new_ones(1, 1, 3, 3))
    tokens = [values(2, 3, 100, 8) for _ in range(3)]
    yield "mra2_layout", (*tokens[:2], None, 6)
    yield "mra2_attention", (*tokens, torch.rand(2, 100) < 0.9, 6, "full")
    yield "mra2_attention", (*tokens, None, 6, "sparse", 1, 1)
    pairs = torch.stack([torch.randperm(12)[:5] for _ in range(2)])
    yield "mra_mm_to_sparse", (values(2, 3, 8, 32), values(2, 4, 8, 32), pairs)
    yield "mra_sparse_dense_mm", (values(2, 5, 32, 32), pairs, values(2, 4, 8, 32), 3)
    yield "mra_reduce_sum", (values(2, 5, 32, 32), pairs, 3, 4)
    yield "mra_scatter", (values(2, 3, 32), pairs, 4)
    yield "mra_index_max", (values(2, 32, 5), pairs, 3, 4)


def decoder_samples():
    query, key, value = values(1, 4, 40, 8), values(1, 2, 40, 8), values(1, 2, 40, 6)
    offsets = ints(0, 13, 13, 38)
    numbers = (True, 9, -1, 2, None, 3.0, 0.0)
    yield "exact_attention", (query, key, value, *numbers, values(1, 4, 40), values(4))
    ranges = torch.randint(40, (1, 40, 2))
    yield "exact_attention", (query, key, value, *numbers, None, None, offsets, offsets, ranges)
    caches = (torch.randn(2, 2, 30, 8), torch.randn(2, 2, 30, 8), ints(4, 20))
    new = [torch.randn(2, heads, 3, 8) for heads in (4, 2, 2)]
    yield "cached_attention", (new[0], *caches)
    yield "cached_attention", (new[0], *(cache.clone() for cache in caches), *new[1:])
    yield "selected_attention", (query, key, value, torch.randint(-1, 5, (1, 2, 40, 3)), 8)
    gates = [values(1, 4, 40) for _ in range(3)]
    yield "nsa_attention", (query, key, value, *gates, 4, 4, 6, None, offsets)
    yield "nsa_block_indices", (query, key, 4, 4)
    yield "moba_attention", (query, key, value, 8, 2)
    yield "moba_block_indices", (query, key, 8, 2, None, offsets)
    grid = [values(2, 5, 6, 2, 8) for _ in range(3)]
    yield "neighborhood_attention", (*grid, [3, 2], [1, 2], [1], [True, False])
    yield "rotary", (query, torch.arange(40).unsqueeze(0), 500.0, 4)
    x, other, weight = values(2, 5, 8), values(2, 5, 8), values(11, 8)
    yield "layer_norm", (x, values(8), values(8), 1e-5, other)
    yield "rms_norm", (x, values(8))
    yield "add_rms_norm", (x, other, values(8))
    yield "swiglu", (x, other)
    yield "swiglu_linear", (x, other, weight)
    yield "linears", (x, [weight, values(3, 8)], [None, values(3)])
    yield "linears", (torch.randn(2, 8), [torch.randn(5, 8)], [torch.randn(5)])
    yield "embedding", (weight, torch.randint(11, (2, 5)), 3)
    yield "linear_cross_entropy", (x, weight, torch.randint(11, (2, 5)))


def voxel_samples():
    indices = torch.nonzero(torch.rand(2, 4, 5, 3) < 0.4).flip(0).int()
    sites = (indices, [4, 5, 3], 2)
    yield "submanifold_map", (*sites, [3])
    yield "strided_map", (*sites, [2], [2])
    x, weight = values(len(indices), 3), values(4, 3, 3, 3, 3)
    yield "sparse_conv", (x, weight, values(4), ops.submanifold_map(*sites, [3]))
    strided = ops.strided_map(*sites, [3], [2], [1])
    yield "sparse_conv", (values(len(strided[0]), 3), weight, None, strided, True)
    yield "sparse_max_pool", (x, strided)
    clouds = (torch.rand(30, 4), ints(10, 20))
    grid = ([0.25, 0.5, 0.5], [0.0, 0.0, 0.0, 0.75, 1.0, 1.0])
    yield "dynamic_voxelize", (*clouds, *grid)
    yield "point_to_voxel", (*clouds, *grid, 5, 2)
    yield "voxel_grid_sample", (*clouds, 0.3, 1)
    voxels = ops.dynamic_voxelize(*clouds, *grid)
    yield "voxel_pool", (values(30, 3), voxels, "max")
    yield "voxel_unpool", (values(len(voxels[0]), 3), voxels)
    yield "serialize", (indices, ["hilbert", "z-trans"], 3, 2)
    yield "patch_padding", (ints(6, 2), 4)


# These read sizes from the data, and so are called before a traced model.
NOT_TRACED = {
    "dynamic_voxelize",
    "knn.edges",
    "knn_graph",
    "neighbor_list",
    "patch_padding",
    "point_to_voxel",
    "radius",
    "radius_graph",
    "strided_map",
    "voxel_grid_sample",
}


def all_samples():
    torch.manual_seed(0)
    families = [scatter_samples, graph_samples, point_samples, sphere_samples, attention_samples]
    families += [decoder_samples, voxel_samples, geometry_samples]
    return [sample for family in families for sample in family()]
