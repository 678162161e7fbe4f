"""Building datasets and loading batches."""
