"""Exports a graph classifier that calls offgrid's ops, as a package for the program `deploy`."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

FEATURES = 8


class GraphClassifier(nn.Module):
    """Two rounds of message passing, and the maximum over each graph's nodes."""

    def __init__(self, hidden: int = 32, classes: int = 3) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(FEATURES, hidden), nn.Linear(hidden, hidden)])
        self.head = nn.Linear(hidden, classes)

    def forward(self, x: Tensor, edge_index: Tensor, indptr: Tensor) -> Tensor:
        ops = torch.ops.offgrid
        plan = ops.graph_plan(edge_index, x.shape[0])  # sorted once, for both layers
        for layer in self.layers:
            x = layer(x + ops.gather_reduce(x, plan, reduce="mean")).relu()
        pooled, _ = ops.segment_max_csr(x, indptr)
        scores: Tensor = self.head(pooled)
        return scores


def random_graphs(graphs: int, nodes: int, device: str) -> dict[str, Tensor]:
    """A batch of graphs with `nodes` nodes and four times as many edges each."""
    first_nodes = torch.arange(graphs + 1, device=device) * nodes
    ends = torch.randint(nodes, (2, graphs, 4 * nodes), device=device) + first_nodes[:-1, None]
    x = torch.randn(graphs * nodes, FEATURES, device=device)
    return {"x": x, "edge_index": ends.flatten(1), "indptr": first_nodes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, required=True, help="the path of liboffgrid.so")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.ops.load_library(options.library)
    options.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = GraphClassifier().to(options.device).eval()
    program = torch.export.export(
        model,
        tuple(random_graphs(4, 10, options.device).values()),
        dynamic_shapes=({0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),
    )
    torch._inductor.aoti_compile_and_package(program, package_path=str(options.out / "model.pt2"))

    # A batch of another size, and what the package should make of it.
    inputs = random_graphs(7, 25, options.device)
    for name, tensor in {**inputs, "expected": model(**inputs)}.items():
        np.save(options.out / f"{name}.npy", tensor.numpy(force=True))


if __name__ == "__main__":
    main()
