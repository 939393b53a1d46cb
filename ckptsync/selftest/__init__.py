"""`ckptsync selftest`: holds live engines to cold starts, on this host's vLLM and device.

`run` starts a `host` process and records its verdict. There, `checks` syncs an `engine` on each of the `models`,
and a `witness` in each worker tells what the model holds.
"""
