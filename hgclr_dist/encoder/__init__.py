"""Hugging Face encoders that run on packed sequences."""
