"""`ckptsync doctor`: what is wrong with a quantized checkpoint, and the repairs that are certain."""
