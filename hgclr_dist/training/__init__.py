"""One worker's training loop."""
