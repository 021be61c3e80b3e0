"""DualPrompt (Wang et al., ECCV 2022): a general prefix for all tasks, and an expert prefix for each."""

from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from clbench import Backbone, InputError, Task, from_recipe
from clbench.methods.prompting import PromptMethod, PromptRecipe, new_prompt

GENERAL_BLOCKS, EXPERT_BLOCKS = 2, 3


class DualPrompt(PromptMethod):
    data_parallel = True

    class Config(PromptRecipe):
        general_length: int = from_recipe(5, ge=1)
        expert_length: int = from_recipe(5, ge=1)

    old_experts: Tensor
    old_keys: Tensor

    def __init__(self, backbone: Backbone, config: Config) -> None:
        super().__init__(backbone, config)
        if len(self.vit.blocks) < GENERAL_BLOCKS + EXPERT_BLOCKS or type(self.vit.blocks[0]) is not Block:
            raise InputError(
                "DualPrompt needs a ViT with at least five standard blocks. Choose another --backbone."
            )
        # A prefix is blocks x (keys, values) x length x width.
        self.general = nn.Parameter(new_prompt(GENERAL_BLOCKS, 2, config.general_length, self.vit.embed_dim))
        self.expert = nn.Parameter(new_prompt(1, EXPERT_BLOCKS, 2, config.expert_length, self.vit.embed_dim))
        self.key = nn.Parameter(new_prompt(1, backbone.num_features))
        self.register_buffer("old_experts", self.expert.detach()[:0].clone())
        self.register_buffer("old_keys", self.key.detach()[:0].clone())

    def learn(self, task: Task) -> None:
        if task.index:
            # The new expert starts as a copy of the last one; its key starts afresh.
            self.old_experts = torch.cat([self.old_experts, self.expert.detach()])
            self.old_keys = torch.cat([self.old_keys, self.key.detach()])
            self.key = nn.Parameter(new_prompt(*self.key.shape).to(task.device))
        super().learn(task)

    def prompted(self, images: Tensor, *, learning: bool) -> tuple[Tensor, Tensor]:
        keys = self.key if learning else torch.cat([self.old_keys, self.key])
        experts = self.expert if learning else torch.cat([self.old_experts, self.expert])
        closeness, chosen = self.cosines(images, keys).max(dim=1)
        general = self.general.expand(len(images), *self.general.shape)
        prefixes = [*general.unbind(1), *experts.index_select(0, chosen).unbind(1)]
        with self.backbone.autocast():
            tokens = self.tokens(images)
            for index, block in enumerate(self.vit.blocks):
                tokens = (
                    with_prefix(block, tokens, prefixes[index]) if index < len(prefixes) else block(tokens)
                )
        return self.vit.forward_head(self.vit.norm(tokens.float()), pre_logits=True), closeness


def with_prefix(block: Any, tokens: Tensor, prefix: Tensor) -> Tensor:
    """A transformer block whose attention also sees `prefix`: images x (keys, values) x length x width."""
    attention = block.attn

    def heads(values: Tensor) -> Tensor:
        return values.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)

    queries, keys, values = map(heads, attention.qkv(block.norm1(tokens)).chunk(3, dim=-1))
    keys = torch.cat([heads(prefix[:, 0]), attention.k_norm(keys)], dim=2)
    values = torch.cat([heads(prefix[:, 1]), values], dim=2)
    attended = (
        F.scaled_dot_product_attention(attention.q_norm(queries), keys, values).transpose(1, 2).flatten(2)
    )
    tokens = tokens + block.ls1(attention.proj(attention.norm(attended)))
    return tokens + block.ls2(block.mlp(block.norm2(tokens)))
