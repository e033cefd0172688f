"""Whole models through torch.compile, torch.export and AOTInductor, at two sizes or more."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from models import FAMILIES, Everything
from samples import NOT_TRACED, all_samples, on, ops, overload_named
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

EXAMPLE = Path(__file__).parents[2] / "examples" / "deploy"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4, check_device=False)


def training_step(forward, model, inputs):
    """The outputs, the parameters' gradients, and the running statistics."""
    outputs = forward(*inputs)
    loss = sum(output.sin().sum() for output in outputs)
    return outputs, torch.autograd.grad(loss, list(model.parameters())), list(model.buffers())


def test_compiles_once_for_all_sizes_with_backward(device):
    model = Everything().to(device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True)
    for size, stance in [(17, "default"), (19, "fail_on_recompile")]:
        inputs = on(device, Everything.inputs(size))
        with torch.compiler.set_stance(stance):
            actual = training_step(compiled, twin, inputs)
        expected = training_step(model, model, inputs)
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_exports_with_dynamic_shapes(family, device):
    model = family().to(device).eval()
    program = torch.export.export(
        model, on(device, family.inputs(3)), dynamic_shapes=family.dynamic
    )
    inputs = on(device, family.inputs(5))
    for form in [program, program.run_decompositions()]:
        assert_close(form.module()(*inputs), model(*inputs))


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, *inputs):
    """With the first axis of each input dynamic, and only inner ops left."""
    shapes = (({0: torch.export.Dim.DYNAMIC},) * len(inputs),)
    program = torch.export.export(Call(function), inputs, dynamic_shapes=shapes)
    return program.run_decompositions().module()


def test_an_exported_softmax_needs_no_size():
    x, index = torch.randn(9, 3), torch.tensor([700, 2, 2, 5, 700, 0, 2, 41, 5])
    softmax = exported(lambda x, index: ops.scatter_softmax(x, index, 0), x[:4], index[:4])
    assert_close(softmax(x, index), ops.scatter_softmax(x, index, 0))
    with pytest.raises(RuntimeError, match="out of range"):
        softmax(x, index - 1)


def test_an_exported_model_keeps_the_checks_of_small_sizes():
    x, index = torch.randn(6, 3), torch.randint(4, (6,))
    with pytest.raises(RuntimeError, match="every index is out of range"):
        exported(lambda x, index: ops.scatter_sum(x, index, 0), x, index)(x, index - 9)
    mlp = exported(lambda x: ops.apply_mlp(x, [torch.ones(8, 3)], [], [], [], [], "batch"), x)
    with pytest.raises(RuntimeError, match="more than one value for each channel"):
        mlp(x[:1])


def deploy(build, folder, *inputs):
    command = [build / "bin" / "deploy", folder / "model.pt2", folder, *inputs]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_package_of_every_family_runs_without_python(device, build, tmp_path):
    model = Everything().to(device).eval()
    program = torch.export.export(model, on(device, model.inputs(3)), dynamic_shapes=model.dynamic)
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    for size in [2, 6]:
        inputs = model.inputs(size)
        paths = [tmp_path / f"input_{i}.npy" for i in range(len(inputs))]
        for path, tensor in zip(paths, inputs, strict=True):
            np.save(path, tensor.numpy())
        run = deploy(build, tmp_path, *paths)
        assert run.returncode == 0, run.stderr
        for i, expected in enumerate(model(*on(device, inputs))):
            assert_close(torch.from_numpy(np.load(tmp_path / f"output_{i}.npy")), expected)


class EverySample(torch.nn.Module):
    """Takes the tensors of all samples, and returns all their results."""

    def __init__(self, device):
        super().__init__()
        # A plan's overload reaches the same inner ops as the default one, except on the sphere.
        samples = [s for s in all_samples() if ".plan" not in s[0] or s[0].startswith("disco")]
        samples = [s for s in samples if s[0] not in NOT_TRACED]
        self.ops = [overload_named(name) for name, _ in samples]
        self.leaves, self.structure = tree_flatten(on(device, [given for _, given in samples]))

    def inputs(self):
        return tuple(leaf.detach().clone() for leaf in self.leaves if torch.is_tensor(leaf))

    def forward(self, *tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        calls = zip(self.ops, tree_unflatten(leaves, self.structure), strict=True)
        return tree_leaves([op(*arguments) for op, arguments in calls])


def test_a_package_passes_every_op_its_arguments(device, tmp_path):
    model = EverySample(device)
    program = torch.export.export(model, model.inputs())
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    assert_close(torch._inductor.aoti_load_package(path)(*model.inputs()), model(*model.inputs()))


def test_the_deploy_example(device, build, tmp_path):
    options = ["--library", build / "lib" / "liboffgrid.so", "--out", tmp_path, "--device", device]
    subprocess.run([sys.executable, EXAMPLE / "export.py", *options], check=True)
    x, edge_index, indptr = (tmp_path / f"{name}.npy" for name in ["x", "edge_index", "indptr"])
    run = deploy(build, tmp_path, x, edge_index, indptr)
    assert run.returncode == 0 and f"on {device}" in run.stdout, run.stderr
    assert_close(np.load(tmp_path / "output_0.npy"), np.load(tmp_path / "expected.npy"))

    np.save(edge_index, np.load(edge_index) + 1000)
    assert "out of range" in deploy(build, tmp_path, x, edge_index, indptr).stderr
    np.save(x, np.load(x).astype(np.float64))
    assert "dtype" in deploy(build, tmp_path, x, edge_index, indptr).stderr
