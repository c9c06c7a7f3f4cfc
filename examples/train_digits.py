"""Train a small classifier on scikit-learn's digits, and evaluate it after each epoch.

aggregator watch evals/digits &
torchrun --standalone --nproc-per-node 3 examples/train_digits.py evals/digits
"""

import argparse

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from writer import Writer, indexed

EPOCHS = 4
TEST_SAMPLES = 400  # 3 ranks do not divide it, so the sampler pads with two repeats


def load_split() -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float64), torch.tensor(labels)
    train = TensorDataset(x[:-TEST_SAMPLES], y[:-TEST_SAMPLES])
    return train, TensorDataset(x[-TEST_SAMPLES:], y[-TEST_SAMPLES:])


def make_model() -> nn.Module:
    torch.manual_seed(0)
    # float64, so that a rerun in one process with other batches agrees to many digits.
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).double()


def main(root: str, weights: str | None) -> None:
    dist.init_process_group("gloo")
    train_set, test_set = load_split()
    model = make_model()
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    shuffler: DistributedSampler[int] = DistributedSampler(train_set)
    train_loader = DataLoader(train_set, 16, sampler=shuffler)
    test_loader = DataLoader(test_set, 32, sampler=DistributedSampler(test_set, shuffle=False))

    test_loader = indexed(test_loader)
    for epoch in range(EPOCHS):
        shuffler.set_epoch(epoch)
        for x, y in train_loader:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(parallel(x), y))
            optimizer.step()
        with torch.no_grad(), Writer(root, size=len(test_set), model=model, step=epoch) as writer:
            for index, (x, y) in test_loader:
                writer.log(index, logits=model(x), target=y, image=x.view(-1, 8, 8))

    if weights and dist.get_rank() == 0:
        torch.save(model.state_dict(), weights)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--weights", help="where to save the trained model")
    main(**vars(parser.parse_args()))
