"""Hugging Face checkpoints on disk: reading them, and writing their block-FP8 form."""
