"""`ckptsync bench`: ckptsync against vLLM's own ways of updating weights, and against plain copies."""
