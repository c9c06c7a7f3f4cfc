"""The limit on memory, and the places where what exceeds it is kept."""
