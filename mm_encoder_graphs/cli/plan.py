"""Print the budgets, capacities and buffer memory of a capture profile."""

import argparse
import math

from ..text_tables import format_table
from .options import add_model_arguments, capture_config

MIB = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = capture_config(args)

    import torch

    from ..checkpoint import model_name, open_checkpoint
    from ..engine.buffers import Buffers
    from ..engine.graphs import graph_sizes
    from ..engine.options import checked_dtype
    from ..tower.layout import LayoutFormat

    # A plan is often made away from the GPU that it is for, and needs no weights.
    dtype = checked_dtype(args.dtype or ("float32" if args.device == "cpu" else "bfloat16"))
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
        layout = LayoutFormat(adapter.spec, tokens, frames)
        largest = Buffers.allocate(layout, torch.device("meta"), dtype).nbytes
        budgets = ", ".join(map(str, graph.budgets))
        rows.append((budgets, tokens, items, frames, f"{largest / MIB:,.1f}"))
    print(format_table(("budget", "capacity", "items", "frames", "buffer MiB"), rows))
    print(f"{len(graphs)} graphs share the largest one's buffers: {largest / MIB:,.1f} MiB")
    return 0
