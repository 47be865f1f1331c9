"""One HTML page about runs. It reads their folders alone, and imports no torch, so it starts at once."""
