"""The smallest evaluations with two ranks: one sample each, and an accuracy of 0.5."""

import numpy as np

RANKS = [[([rank], {"logits": np.array([[1.0, 0.0]]), "target": [rank]})] for rank in range(2)]


def flip(data):
    return data[:60] + bytes([data[60] ^ 1]) + data[61:]


HALF_RIGHT = [[([rank], {"pred": [rank], "target": [1]})] for rank in range(2)]


RIGHT_AND_WRONG = [[([0], {"pred": [1], "target": [1]})], [([1], {"pred": [0], "target": [1]})]]
