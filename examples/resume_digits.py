"""Evaluate a classifier of digits with any number of processes, started at any time.

python -m examples.resume_digits evals/digits-array
"""

import sys

from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB

from writer import Writer

TRAIN_SAMPLES = 1000


def main(root: str) -> None:
    images, labels = load_digits(return_X_y=True)
    model = GaussianNB().fit(images[:TRAIN_SAMPLES], labels[:TRAIN_SAMPLES])
    x, y = images[TRAIN_SAMPLES:], labels[TRAIN_SAMPLES:]
    with Writer(root, size=len(y), resume="naive Bayes", aggregate=True) as writer:
        # With wait=True, a process stays to take over from any other that dies.
        for ids in writer.remaining(range(len(y)), batch_size=32, wait=True):
            writer.log(ids, pred=model.predict(x[ids]), target=y[ids])
    print(writer.result().metrics)


if __name__ == "__main__":
    main(sys.argv[1])
