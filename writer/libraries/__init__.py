"""What the writer assumes of the training libraries: their versions, and their private parts."""
