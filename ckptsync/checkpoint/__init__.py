"""Hugging Face checkpoints: reading and checking their files, and writing their quantized form."""
