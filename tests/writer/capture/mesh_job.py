"""On 4 ranks: the same tensors under every placement on a 2 x 2 mesh, one evaluation each."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from writer import InputError, Mean, Writer, top_k

try:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode
except ImportError:  # torch 2.4
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed._tensor.debug import CommDebugMode

PLACEMENTS = {
    "replicated": (Replicate(), Replicate()),
    "rows": (Shard(0), Replicate()),
    "rows-twice": (Shard(0), Shard(0)),
    "rows-and-classes": (Shard(0), Shard(2)),
    "classes-replicated": (Shard(2), Replicate()),
    "classes-twice": (Shard(2), Shard(2)),
    "rows-and-tokens": (Shard(0), Shard(1)),
}


def batches():
    """Rows, tokens and classes that the mesh does not divide, so some local parts are empty."""
    generator, start = torch.Generator().manual_seed(0), 0
    for rows, tokens in [(5, 3), (1, 4), (7, 1), (4, 4)]:
        logits = torch.randn(rows, tokens, 3, generator=generator).bfloat16()
        yield (
            torch.arange(start, start + rows),
            logits,
            torch.randint(3, (rows, tokens), generator=generator),
        )
        start += rows


def main(root):
    mesh, rank, seen = init_device_mesh("cpu", (2, 2)), dist.get_rank(), {}

    def evaluate(name, placements, shift=0, **options):
        placed = [(i + shift, distribute_tensor(x, mesh, placements), y) for i, x, y in batches()]
        # Ranks cut their shards at different rows.
        options["buffer_bytes"] = 1 if rank % 2 else 1 << 20
        with (
            CommDebugMode() as calls,
            Writer(root, size=17, name=name, task="tokens", **options) as writer,
        ):
            for index, logits, target in placed:
                writer.log(index, logits=logits, target=target)
        assert calls.get_total_counts() == 0
        return writer

    for name, placements in PLACEMENTS.items():
        evaluate(name, placements)
    evaluate("misaligned", PLACEMENTS["rows-and-classes"], shift=rank % 2)
    evaluate("slice-left-out", PLACEMENTS["rows-and-classes"], ranks=[0, 2])
    evaluate("two-writers", PLACEMENTS["rows"], ranks=[1, 3])
    last_stage = evaluate("last-stage", PLACEMENTS["replicated"], ranks=[3], aggregate=True)
    seen["accuracy"] = last_stage.result(120).metrics["accuracy"]

    def place(*placements):
        return DTensor.from_local(torch.zeros(2, 2, 2), mesh, placements)

    refused = {
        "partial": {"x": place(Replicate(), Partial())},
        "partial-mean": {"x": Mean(place(Replicate(), Partial()).sum())},
        "two-axes": {"x": place(Shard(1), Shard(2))},
        "in-a-list": {"x": [place(Replicate(), Replicate())] * 2},
    }
    with Writer(root, size=0, name="refused") as writer:
        for name, columns in refused.items():
            try:
                writer.log([0, 1], **columns)
            except InputError as error:
                seen[name] = str(error)
    try:
        top_k(place(Replicate(), Shard(2)), 1)
    except InputError as error:
        seen["helper"] = str(error)
    Path(root, f"seen-{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
