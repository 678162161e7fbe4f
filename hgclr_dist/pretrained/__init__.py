"""Hugging Face model directories and tokenizers."""
