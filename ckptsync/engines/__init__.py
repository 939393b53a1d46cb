"""The targets that a replica can keep up to date."""
