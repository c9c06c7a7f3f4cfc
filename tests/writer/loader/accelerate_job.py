"""Every way in which Accelerate shares out a loader, with `indexed` before and after it."""

import itertools
import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, TensorDataset

from writer import Mean, Writer, indexed

SETTINGS = {
    "default": {},
    "split": {"split_batches": True},
    "dispatch": {"dispatch_batches": True},
    "dispatch-split": {"dispatch_batches": True, "split_batches": True},
    "uneven": {"even_batches": False},
    "uneven-split": {"even_batches": False, "split_batches": True},
}
# With batches of 6, 37 has the most padding that there can be, and 5 has more padding than data.
SIZES = (37, 47, 5)
CASES = list(itertools.product(SETTINGS, SIZES, ("before", "after")))


def make_data(size):
    generator = torch.Generator().manual_seed(size)
    return torch.randn(size, 3, generator=generator), torch.arange(size) % 3


def main(root):
    for setting, size, order in CASES:
        configuration = DataLoaderConfiguration(**SETTINGS[setting])
        accelerator = Accelerator(cpu=True, dataloader_config=configuration)
        torch.manual_seed(accelerator.process_index)
        loader = DataLoader(TensorDataset(*make_data(size)), 6, shuffle=size == 47)
        if order == "before":
            loader = accelerator.prepare(indexed(loader))
        else:
            loader = indexed(accelerator.prepare(loader))
        for name, noise in (("steady", 0), ("dropout", 1)):
            with Writer(f"{root}/{setting}-{size}-{order}", size=size, name=name) as writer:
                # Accelerate 1.3 yields None on a rank that has no batches.
                for index, (x, y) in itertools.takewhile(bool, loader):
                    writer.log(index, logits=x + noise * torch.rand_like(x), target=y)
        if order == "after":
            with Writer(f"{root}/{setting}-{size}-{order}", size=size, name="loss") as writer:
                gathered = []
                for index, (x, _) in itertools.takewhile(bool, loader):
                    writer.log(index, loss=Mean(x.double().mean()))
                    if "uneven" not in setting:
                        gathered += accelerator.gather_for_metrics(index).tolist()
            if gathered:
                assert sorted(gathered) == list(range(size)), setting
                assert len(loader) == sum(1 for _ in loader), setting
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
