"""Adapters for RL frameworks. Each needs its framework, so none is imported with the package."""
