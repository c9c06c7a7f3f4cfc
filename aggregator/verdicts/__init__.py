"""Gets a verdict for each sample from each scorer, stores it, and makes columns of them."""
