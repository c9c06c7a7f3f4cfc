"""Forks before and after it has used a bucket, and prints what each process could do."""

import os
import sys

from writer import WriteError, Writer


def evaluate(name):
    try:
        with Writer(sys.argv[1], size=1, name=name) as writer:
            writer.log([0], x=[1.0])
        print(name, "wrote", flush=True)
    except WriteError as error:
        print(name, "was told to spawn" if "'spawn'" in str(error) else error, flush=True)


def main():
    for name in ("early", "late"):
        if not (child := os.fork()):
            evaluate(f"{name}-child")
            sys.exit()  # the ordinary way, which frees what it has inherited
        assert os.waitpid(child, 0)[1] == 0
        evaluate(f"{name}-parent")


if __name__ == "__main__":
    main()
