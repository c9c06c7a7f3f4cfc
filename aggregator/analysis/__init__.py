"""What a single number can't tell: slices, intervals, worst samples and comparisons.

Each works by calling a metric's `reduce` on other selections of the same per-sample statistics, so
no metric has code of its own for them.
"""
