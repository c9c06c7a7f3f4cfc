"""Under torchrun: logs each Parquet file's rows as if a model had made them."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, StackDataset

from writer import Writer, indexed

warnings.filterwarnings("error", category=UserWarning)  # good data gets none
dist.init_process_group("gloo")
root, *files = sys.argv[1:]
for file in map(Path, files):
    frame = pd.read_parquet(file).set_index("index")
    dataset = StackDataset(**{name: torch.tensor(np.stack(frame[name])) for name in frame})
    loader = DataLoader(dataset, batch_size=256, sampler=DistributedSampler(dataset))
    with Writer(root, size=len(dataset), name=file.parent.name) as writer:
        for index, batch in indexed(loader):
            writer.log(index, **batch)
dist.destroy_process_group()
