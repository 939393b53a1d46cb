"""Making a trainer's forward pass compute with the weights that the replicas serve."""
