"""What algorithms and files both need of a whole model: its layers, its processes, and reports on it."""
