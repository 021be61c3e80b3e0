"""Steps that the converters to timm's names share."""

import re
from collections.abc import Callable, Iterable

import torch

from clbench.backbones.blueprint import State


def renamed(key: str, rules: Iterable[tuple[str, str | Callable[[re.Match[str]], str]]]) -> str:
    """Apply each (pattern, replacement) in turn."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def fuse_attention(state: State) -> State:
    """Join `attn.query`, `.key` and `.value` into `attn.qkv`. Loading reports an incomplete trio."""
    fused = dict(state)
    for query in (key for key in state if ".attn.query." in key):
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in state and state[part].shape == state[query].shape for part in parts):
            fused[query.replace("query", "qkv")] = torch.cat([fused.pop(part) for part in parts])
    return fused
