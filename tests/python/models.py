"""A small model for each family. `inputs(size)` differ in every axis that `dynamic` names."""

import itertools

import torch
from torch import nn
from torch.export import Dim

ops = torch.ops.offgrid


class Pooling(nn.Module):
    dynamic = ({0: Dim("rows")}, {0: Dim("rows")})

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 8)

    def forward(self, x, index):
        x = self.linear(x)
        largest, _ = ops.scatter_max(x, index, 0)  # the number of groups comes from the data
        plan = ops.index_plan(index, largest.shape[0])
        weights = ops.scatter_softmax(x, plan, 0)
        return largest + ops.scatter_sum(weights * x, plan, 0) + ops.scatter_std(x, plan, 0)

    @staticmethod
    def inputs(size):
        return torch.randn(20 * size, 6), torch.randint(size + 2, (20 * size,))


class Graph(nn.Module):
    dynamic = ({0: Dim("nodes")}, {1: Dim("edges")})

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 8)
        self.scores = nn.Parameter(torch.randn(2, 2, 4))

    def forward(self, x, edge_index):
        edge_index = edge_index[:, edge_index[0] != edge_index[1]]  # and so does this size
        plan = ops.graph_plan(edge_index, x.shape[0])
        weight = ops.normalize_edges(x.new_ones(edge_index.shape[1]), plan, x.shape[0])
        x = ops.gather_reduce(self.linear(x), plan, weight).view(-1, 2, 4)
        source, target = ((x * scores).sum(2) for scores in self.scores)
        return ops.gather_attention(x, plan, source, target) + ops.gather_max(x, edge_index)[0]

    @staticmethod
    def inputs(size):
        return torch.randn(7 * size, 6), torch.randint(7 * size, (2, 31 * size))


class SharedMlp(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        pairs = itertools.pairwise(widths)
        self.linears = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in pairs)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])

    def layers(self):
        members = ["weight", "bias", "running_mean", "running_var"]
        lists = [[getattr(norm, member) for norm in self.norms] for member in members]
        weights = [linear.weight for linear in self.linears]
        return weights, *lists, "batch" if self.training else "running"


class Points(nn.Module):
    dynamic = ({0: Dim("clouds"), 1: Dim("points")}, {0: Dim("clouds"), 2: Dim("points")})

    def __init__(self):
        super().__init__()
        self.down = SharedMlp(3 + 4, 16, 24)
        self.up = SharedMlp(24 + 4, 8)

    def forward(self, xyz, features):
        picks = ops.farthest_point_sample(xyz, 8)
        centres = ops.gather_points(xyz.transpose(1, 2), picks).transpose(1, 2)
        slots, _, _ = ops.ball_query(1.2, 6, xyz, centres)
        coarse = ops.grouped_mlp(xyz, centres, features, slots, *self.down.layers())
        distance, nearest = ops.three_nn(xyz, centres)
        weight = torch.softmax(-distance, 2)
        return ops.interpolated_mlp(coarse, nearest, weight, features, *self.up.layers())

    @staticmethod
    def inputs(size):
        return torch.randn(size, 13 * size + 5, 3), torch.randn(size, 4, 13 * size + 5)


class Sphere(nn.Module):
    dynamic = ({0: Dim("fields"), 2: Dim("nlat"), 3: Dim("nlon")},)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 3, 4))
        self.bias = nn.Parameter(torch.randn(5))
        self.back = nn.Parameter(torch.randn(2, 5, 4))

    def forward(self, x):
        shape = x.shape[-2:]
        y = ops.disco_conv(x, self.weight, self.bias, shape, 2, "morlet").tanh()
        y = ops.disco_conv_transpose(y, self.back, None, shape, 2, "morlet")
        y = ops.resample_s2(y, (6, 10), grid_out="legendre-gauss")
        return y - ops.quadrature_s2(y, "legendre-gauss", True)[..., None, None]

    @staticmethod
    def inputs(size):
        return (torch.randn(size, 3, 2 * size + 5, 4 * size + 4),)


class Attention(nn.Module):
    # Whole and partial blocks put conditions on the length, which export may then derive.
    dynamic = ({0: Dim("samples"), 1: Dim.DYNAMIC},)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 3 * 2 * 12)

    def forward(self, x):
        query, key, value = self.linear(x).unflatten(2, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        blocks = torch.arange((x.shape[1] + 31) // 32, device=x.device)
        layout = ops.block_layout(((blocks[:, None] - blocks).abs() <= 1)[None, None])
        near, _ = ops.block_sparse_attention(query, key, value, layout, causal=True)
        return near + ops.mra2_attention(query, key, value, None, 2 * blocks.shape[0], "full")

    @staticmethod
    def inputs(size):
        return (torch.randn(size, 45 * size, 6),)


FAMILIES = [Pooling, Graph, Points, Sphere, Attention]


class Everything(nn.Module):
    """All five in one, since each run of the compiler is slow to start."""

    dynamic = (sum((family.dynamic for family in FAMILIES), ()),)

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(family() for family in FAMILIES)

    def forward(self, *inputs):
        outputs = []
        for part in self.parts:
            outputs.append(part(*inputs[: len(part.dynamic)]))
            inputs = inputs[len(part.dynamic) :]
        return tuple(outputs)

    @staticmethod
    def inputs(size):
        return sum((family.inputs(size) for family in FAMILIES), ())
