"""A ViT's blocks, one at a time: one compiled block serves all, and the last computes only what is read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.layers import Attention, DropPath
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules import module as torch_modules

# Layers from these modules treat each token alone.
_TOKENWISE = (
    "torch.nn.modules.linear",
    "torch.nn.modules.activation",
    "torch.nn.modules.normalization",
    "torch.nn.modules.dropout",
    "timm.layers.activations",
    "timm.layers.drop",
    "timm.layers.layer_scale",
    "timm.layers.mlp",
    "timm.layers.norm",
)
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def input_tokens(vit: Any, images: Tensor) -> Tensor:
    return vit.norm_pre(vit.patch_drop(vit._pos_embed(vit.patch_embed(images))))


def output_tokens(
    vit: Any,
    tokens: Tensor,
    run: Callable[..., Tensor],
    read: int | None,
    prefixes: Sequence[Tensor],
    adapters: Sequence[nn.Module],
) -> Tensor:
    """The first `read` tokens after the final norm. `run` calls a function, compiled or not."""
    last = len(vit.blocks) - 1
    for index, block in enumerate(vit.blocks):
        prefix = prefixes[index] if index < len(prefixes) else None
        adapter = adapters[index] if index < len(adapters) else None
        shortened = index == last and _can_skip_tokens(block) and _is_tokenwise(vit.norm)
        tokens = run(_through_block, block, tokens, read if shortened else None, prefix, adapter)
    return vit.norm(tokens)[:, :read]


def tokens_read(vit: Any) -> int | None:
    """How many of the first tokens its own pooling reads. None is all."""
    reads_one = vit.global_pool == "token" and vit.attn_pool is None
    return 1 if reads_one and _is_as_shipped(vit, "pool", "forward_head") else None


def is_plain_vit(net: Any) -> bool:
    """Whether calling its blocks in turn is all that calling it does."""
    return (
        type(net) is VisionTransformer
        and type(net.blocks) is nn.Sequential
        and not net.grad_checkpointing
        and _is_as_shipped(net, "forward", "forward_features")
        and _is_as_shipped(net.blocks, "forward")
    )


def _through_block(
    block: Any, tokens: Tensor, read: int | None, prefix: Tensor | None, adapter: nn.Module | None
) -> Tensor:
    if read is None and prefix is None and adapter is None:
        return block(tokens)
    normed = block.norm1(tokens)
    is_usual = read is None and prefix is None
    attended = block.attn(normed) if is_usual else _attend(block.attn, normed, read, prefix)
    stream = tokens[:, :read] + block.ls1(attended)
    output = stream + block.ls2(block.mlp(block.norm2(stream)))
    if adapter is None:
        return output
    if adapter.training and read is not None:
        # With as many tokens as ever, its dropout draws the same random numbers.
        stream = F.pad(stream, (0, 0, 0, tokens.shape[1] - stream.shape[1]))
    return output + adapter(stream)[:, :read]


def _attend(attention: Any, tokens: Tensor, read: int | None, prefix: Tensor | None) -> Tensor:
    def heads(values: Tensor) -> Tensor:
        return values.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)

    queries, keys, values = map(heads, attention.qkv(tokens).chunk(3, dim=-1))
    queries, keys = attention.q_norm(queries[:, :, :read]), attention.k_norm(keys)
    if prefix is not None:
        keys = torch.cat([heads(prefix[:, 0]), keys], dim=2)
        values = torch.cat([heads(prefix[:, 1]), values], dim=2)
    attended = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
    return attention.proj(attention.norm(attended))


def _can_skip_tokens(block: Any) -> bool:
    """False if a method has put anything there that could read the other tokens, such as a hook."""
    attention = getattr(block, "attn", None)
    if type(block) is not Block or type(attention) is not Attention:
        return False
    if not attention.fused_attn or getattr(attention, "gate", None) is not None:
        return False
    # These two get all tokens either way, so a LoRA may stand there.
    parts = [part for name, part in block.named_children() if name not in ("norm1", "attn")]
    parts += [part for name, part in attention.named_children() if name != "qkv"]
    whole = _is_as_shipped(block, "forward") and _is_as_shipped(attention, "forward")
    return whole and all(map(_is_tokenwise, parts))


def _is_tokenwise(module: nn.Module) -> bool:
    return all(
        type(part).__module__ in _TOKENWISE and _is_as_shipped(part, "forward") and not _drops(part)
        for part in module.modules()
    )


def _drops(module: nn.Module) -> bool:
    return bool(module.drop_prob if isinstance(module, DropPath) else getattr(module, "p", 0))


def _is_as_shipped(module: nn.Module, *methods: str) -> bool:
    """No hook, and none of these methods replaced, on the module or on its class."""
    if any(getattr(module, f"_{kind}") or getattr(torch_modules, f"_global_{kind}") for kind in _HOOKS):
        return False
    homes = (getattr(getattr(module, name), "__globals__", {}).get("__name__", "") for name in methods)
    return vars(module).keys().isdisjoint(methods) and all(
        home.startswith(("torch.nn.", "timm.")) for home in homes
    )
