"""What travels between a publisher and its replicas."""
