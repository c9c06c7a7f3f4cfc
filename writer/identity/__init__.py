"""Works out which rank this process is, and which attempt it belongs to."""
