"""One of two ranks, in a process that cannot import Lightning: rank.py DATASET FOLDER RANK"""

import sys
from itertools import islice

import torch
import torch.distributed as dist

sys.modules["lightning"] = None
from mtk_assets.dataset import AVLMDataModule  # noqa: E402

dataset, folder, rank = sys.argv[1:]
dist.init_process_group("gloo", f"file://{folder}/group", rank=int(rank), world_size=2)


def keys(loader, count=None):
    return [key for batch in islice(loader, count) for key in batch["__keys__"]]


first, second = (AVLMDataModule(dataset, num_workers=2, micro_batch_size=2, global_batch_size=8) for _ in range(2))
keys(first.train_dataloader(), 5)
state = first.state_dict()
if rank == "0":  # as a trainer does it: one rank saves, and all load
    torch.save(state, f"{folder}/state.pt")
dist.barrier()
second.load_state_dict(torch.load(f"{folder}/state.pt"))
found = {
    "val": keys(first.val_dataloader()),
    "length": len(first.train_dataloader()),
    "straight": keys(first.train_dataloader(), 20),
    "resumed": keys(second.train_dataloader(), 20),
}
torch.save(found, f"{folder}/{rank}.pt")
dist.destroy_process_group()
