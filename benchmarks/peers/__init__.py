"""The alternatives, as a skilled user would write them. Each prints its answers as JSON."""
