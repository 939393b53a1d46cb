"""Tensor names as sources spell them."""

import difflib
import re
from collections.abc import Collection

# Quantization tools hang a layer's kv-cache scales on different modules.
_KV_SCALE = re.compile(
    r"\.self_attn\.(?:(?:attn|[qkv]_proj|qkv_proj)\.(q|k|v|prob)_|([qkv])_proj\.output_|(prob)_output_|(k)v_)scale$"
)


def canonical(name: str) -> str:
    """`self_attn.k_proj.k_scale`, `self_attn.attn.k_scale` and the like become `self_attn.k_scale`."""
    return _KV_SCALE.sub(r".self_attn.\1\2\3\4_scale", name)


def nearest(name: str, known: Collection[str]) -> str | None:
    # Comparing with each of 100,000 names would take minutes, so shortlist those that share the most words.
    words = set(name.split("."))
    shortlist = sorted(known, key=lambda other: (len(words ^ set(other.split("."))), other))[:200]
    return next(iter(difflib.get_close_matches(name[:500], shortlist, n=1, cutoff=0.3)), None)
