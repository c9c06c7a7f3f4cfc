"""No second terminal: the job starts its own aggregator. It runs the same in a notebook.

python examples/one_command.py evals/alone
"""

import sys

import numpy as np

from writer import Writer


def main(root: str) -> None:
    x = np.linspace(0, 1, 100)
    for degree in (1, 2, 3):
        fit = np.polynomial.Polynomial.fit(x, np.exp(x), degree)
        with Writer(root, size=len(x), step=degree, aggregate=True) as writer:
            writer.log(range(len(x)), pred=fit(x), target=np.exp(x))
        print(f"degree {degree}: rmse {writer.result(timeout=120).metrics['rmse']}")


if __name__ == "__main__":
    main(sys.argv[1])
