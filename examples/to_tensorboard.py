"""The job's own aggregator draws each result in TensorBoard.

python examples/to_tensorboard.py evals/fit tb
tensorboard --logdir tb
"""

import sys

import numpy as np

from writer import Writer


def main(root: str, log_directory: str) -> None:
    x = np.linspace(0, 1, 100)
    flags = ["--tensorboard", log_directory]
    for degree in (1, 2, 3):
        fit = np.polynomial.Polynomial.fit(x, np.exp(x), degree)
        with Writer(root, size=len(x), step=degree, aggregate=flags) as writer:
            writer.log(range(len(x)), pred=fit(x), target=np.exp(x))


if __name__ == "__main__":
    main(*sys.argv[1:])
