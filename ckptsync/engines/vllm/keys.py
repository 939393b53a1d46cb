"""What ckptsync is called in vLLM's settings. Every vLLM process imports this, so it imports nothing."""

NAME = "ckptsync"  # of the plugins, the weight-transfer backend and the load format
ONLINE = "ckptsync_online"  # a key of quantization_config: hold exactly what vLLM's online quantization would
COLOCATED = "external_launcher"  # the executor that runs a worker in each of the trainer's processes
