"""Print the budgets, capacities and buffer memory of a capture profile."""

import argparse
import math

from .options import add_model_arguments, buffer_dtype, capture_config

MIB = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = capture_config(args)

    import torch

    from ..bench.report import format_table
    from ..checkpoint import model_name, open_checkpoint
    from ..engine.buffers import Buffers
    from ..engine.graphs import graph_sizes

    dtype = buffer_dtype(args)
    adapter = open_checkpoint(args.model, args.revision, args.subfolder).adapter
    weights = sum(map(math.prod, adapter.weight_shapes().values())) * dtype.itemsize
    name = model_name(args.model, args.subfolder)
    print(f"{name}: {adapter.model_type} in {dtype}, {weights / MIB:,.0f} MiB of weights")
    if config.recorder == "none":
        print("recorder = 'none': no graphs, and no static buffers")
        return 0

    graphs, rows, largest = graph_sizes(adapter, config), [], 0
    for graph in graphs:
        tokens, frames, items = graph.capacity
        largest = Buffers.allocate(graph.format, torch.device("meta"), dtype).nbytes
        budgets = ", ".join(map(str, graph.budgets))
        rows.append((budgets, str(tokens), str(items), str(frames), f"{largest / MIB:,.1f}"))
    print(format_table(("budget", "capacity", "items", "frames", "buffer MiB"), rows))
    print(f"{len(graphs)} graphs share the largest one's buffers: {largest / MIB:,.1f} MiB")
    return 0
