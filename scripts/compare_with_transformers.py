"""Compare clbench's conversion of `transformers` models with that library's own features.

    python scripts/compare_with_transformers.py PHOTO_FOLDER

Needs `transformers`, which clbench does not depend on. Exits with 1 if a checked difference exceeds 1e-4.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image
from torchvision.transforms import functional as image_ops

from clbench.backbones.locate import locate_backbone

TOLERANCE = 1e-4
SMALL = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "patch_size": 8,
    "image_size": 32,
}
VARIANTS = {
    "ViT, tanh GELU, no qkv bias, eps 1e-3": transformers.ViTConfig(
        **SMALL, intermediate_size=100, hidden_act="gelu_new", qkv_bias=False, layer_norm_eps=1e-3
    ),
    "DINOv2, SwiGLU": transformers.Dinov2Config(**SMALL, use_swiglu_ffn=True),
    "DINOv2, registers": transformers.Dinov2WithRegistersConfig(**SMALL, num_register_tokens=4),
}


@torch.no_grad()
def compare(label, name, size, photos):
    source = locate_backbone(name, download=True)
    ours = source.build(size, pretrained=True).eval()
    theirs = transformers.AutoModel.from_pretrained(name).eval()
    difference, cosine = 0.0, 1.0
    for photo in photos:
        image = image_ops.center_crop(image_ops.resize(Image.open(photo).convert("RGB"), size), size)
        pixels = image_ops.normalize(image_ops.to_tensor(image), source.mean, source.std)[None]
        features, expected = ours(pixels), theirs(pixels).last_hidden_state[:, 0]
        difference = max(difference, (features - expected).abs().nan_to_num(torch.inf).max().item())
        cosine = min(cosine, torch.cosine_similarity(features, expected).item())
    print(f"{label}, {size} px: largest difference {difference:.1e}, lowest cosine {cosine:.4f}", flush=True)
    return difference


def compare_random(label, config, photos):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return compare(f"{label} (random weights)", folder, config.image_size, photos)


def main():
    photos = sorted(path for path in Path(sys.argv[1]).iterdir() if path.suffix.lower() in (".jpeg", ".jpg"))
    if not photos:
        sys.exit(f"No JPEG files in {sys.argv[1]}")
    print(f"{len(photos)} photos, transformers {transformers.__version__}, torch {torch.__version__}")
    differences = [compare_random(label, config, photos) for label, config in VARIANTS.items()]
    for name, size in (("google/vit-base-patch16-224", 224), ("facebook/dinov2-small", 518)):
        differences.append(compare(name, name, size, photos))
    # Not checked: away from the native size timm resamples positions with antialiasing, transformers without.
    compare("facebook/dinov2-small (resampled positions)", "facebook/dinov2-small", 224, photos)
    sys.exit(max(differences) > TOLERANCE)


if __name__ == "__main__":
    main()
