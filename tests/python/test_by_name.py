"""What only a call by name has: plans as tensors, layers as lists, and described grids."""

import io

import pytest
import torch
from models import SharedMlp
from samples import ops
from torch.testing import assert_close


def dispatched(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, {event.name for event in profile.events()}


def test_a_graph_plan_spares_the_sort(device):
    x, edge_index = torch.randn(9, 4, device=device), torch.randint(9, (2, 30), device=device)
    plan = ops.graph_plan(edge_index, 9)
    planned, with_plan = dispatched(lambda: ops.gather_reduce(x, plan))
    listed, with_list = dispatched(lambda: ops.gather_reduce(x, edge_index))
    assert "offgrid::_sort_index" in with_list - with_plan
    assert_close(planned, torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]]))
    assert_close(planned, listed)
    # Its halves begin with the index plans of the targets and of the sources.
    assert_close(ops.scatter_sum(ops.gather_groups(x, plan[4:7], 0), plan[:3], 0), planned)


def test_plans_move_between_devices(device):
    src, index = torch.randn(20, 3, device=device), torch.randint(6, (20,))
    plan = [tensor.to(device) for tensor in ops.index_plan(index, 7)]
    assert_close(ops.scatter_max(src, plan, 0), ops.scatter_max(src, index.to(device), 0, None, 7))


def test_layouts_equal_their_masks(device):
    query, key, value = torch.randn(3, 2, 2, 100, 16, device=device)
    blocks = torch.rand(2, 2, 4, 4, device=device) < 0.5
    assert_close(
        ops.block_sparse_attention(query, key, value, ops.block_layout(blocks)),
        ops.block_sparse_attention(query, key, value, blocks),
    )
    chosen = ops.mra2_layout(query, key, None, 9)
    assert_close(
        ops.block_sparse_attention(query, key, value, chosen)[0],
        ops.mra2_attention(query, key, value, None, 9, "sparse"),
    )


def test_the_wrong_plan_is_refused():
    x, edge_index = torch.randn(9, 4), torch.randint(9, (2, 30))
    with pytest.raises(RuntimeError, match="the graph must have 8 tables, but has 3"):
        ops.gather_reduce(x, ops.index_plan(edge_index[1], 9))
    with pytest.raises(RuntimeError, match="the plan has 12 sources"):
        ops.gather_reduce(x, ops.graph_plan(edge_index, 12))
    with pytest.raises(RuntimeError, match="the 3 tensors of index_plan, but there are 8"):
        ops.scatter_sum(x, ops.graph_plan(edge_index, 9), 0)
    with pytest.raises(RuntimeError, match="the plan has 30 rows"):
        ops.scatter_sum(x, ops.index_plan(edge_index[1], 9), 0)


@pytest.mark.parametrize("training", [True, False])
def test_an_mlp_equals_its_modules(training, device):
    ours, theirs = (SharedMlp(3, 8, 5).to(device).train(training) for _ in range(2))
    for norm in ours.norms:
        for tensor in [norm.weight, norm.bias, norm.running_mean, norm.running_var]:
            torch.nn.init.uniform_(tensor, 0.5, 1.5)
    theirs.load_state_dict(ours.state_dict())
    xyz, slots = torch.randn(1, 12, 3, device=device), torch.randint(12, (1, 12, 4), device=device)
    y = (xyz[0, slots[0]] - xyz[0, :, None]).flatten(0, 1)
    for linear, norm in zip(theirs.linears, theirs.norms, strict=True):
        norm.momentum, norm.eps = 0.3, 0.01
        y = norm(linear(y)).relu()
    actual = ops.grouped_mlp(xyz, xyz, None, slots, *ours.layers(), momentum=0.3, eps=0.01)
    assert_close(actual[0].T, y.view(12, 4, 5).amax(1))
    assert_close(ours.layers()[3:5], theirs.layers()[3:5])


def test_more_grids_than_are_kept():
    for _ in range(2):
        for nlat in range(2, 80):
            assert_close(ops.quadrature_s2(torch.ones(nlat, 3)), torch.tensor(4 * torch.pi))


def test_out_is_written_and_not_returned():
    out = torch.ones(3)
    result = ops.scatter_sum(torch.tensor([1.0, 2.0]), torch.tensor([2, 2]), out=out)
    assert out.tolist() == result.tolist() == [1, 1, 4]
    assert result.data_ptr() != out.data_ptr()


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch cannot save TorchScript")
def test_torchscript_may_pass_an_optional_out():
    def pool(src, index, out: torch.Tensor | None, size: int):
        return torch.ops.offgrid.scatter_max(src, index, 0, out, size)[0]

    file = io.BytesIO()
    torch.jit.save(torch.jit.script(pool), file)
    file.seek(0)
    loaded = torch.jit.load(file)
    src, index = torch.tensor([1.0, 5.0, 3.0]), torch.tensor([0, 0, 1])
    assert loaded(src, index, None, 3).tolist() == [5, 3, 0]
    assert loaded(src, index, torch.full((3,), 4.0), 3).tolist() == [5, 4, 4]


def test_the_plan_of_a_neighbour_list_leaves_out_its_spare_edges():
    pos = torch.rand(9, 3)
    edge_index, _, count = ops.neighbor_list(pos, 0.6)
    *_, plan = ops.neighbor_list.plan(pos, 0.6, 90)
    assert_close(ops.gather_reduce(pos, plan), ops.gather_reduce(pos, edge_index))
    assert_close(ops.edge_vectors(pos, plan)[:count], ops.edge_vectors(pos, edge_index))
