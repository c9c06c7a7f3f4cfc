"""Each peer beside Gatherless, on the same data and in one run: `make bench`."""
