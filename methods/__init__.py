"""The built-in methods. They import only public `clbench` names and each other.

The registry reads these tables, and imports a method only when it is used.
"""

METHODS = {
    "scratch": (
        "scratch:Scratch",
        "All data at once, from random weights: the reference for relative scores",
    ),
    "joint": ("joint:Joint", "All data at once, from pre-trained weights"),
    "finetune": (
        "finetune:Finetune",
        "Task after task, all weights, with a supervised or self-supervised loss",
    ),
    "slow-learner": ("slow_learner:SlowLearner", "Task after task, with a much lower rate for the backbone"),
    "slca": ("slca:SLCA", "Slow learner with classifier alignment (Zhang et al., 2023)"),
    "ncm": ("ncm:NearestClassMean", "Frozen backbone; the class mean nearest by cosine"),
    "ewc": ("ewc:EWC", "Elastic weight consolidation: a Fisher-weighted pull towards the earlier weights"),
    "lwf": ("lwf:LwF", "Learning without forgetting: distils the previous model on the new images"),
    "replay": ("replay:Replay", "Experience replay from a reservoir"),
    "derpp": ("derpp:DERPlusPlus", "DER++: replays stored labels and stored logits"),
    "gdumb": ("gdumb:GDumb", "Retrains from the pre-trained weights on a balanced memory alone"),
    "bic": ("bic:BiC", "Exemplars and distillation, then a bias correction of the new logits"),
    "l2p": ("l2p:L2P", "Frozen ViT; each image picks prompts from a pool"),
    "dualprompt": ("dualprompt:DualPrompt", "Frozen ViT; a shared prefix and one per task, picked per image"),
    "s-iprompts": (
        "s_iprompts:SiPrompts",
        "Frozen ViT; a prompt and a head for each domain, picked by k-means",
    ),
    "ranpac": ("ranpac:RanPAC", "First-task adapters, then ridge regression on random features"),
    "fecam": ("fecam:FeCAM", "Frozen backbone; the class mean nearest by that class's Mahalanobis distance"),
    "slda": ("slda:SLDA", "Frozen backbone; streaming linear discriminant analysis"),
    "loranpac": ("loranpac:LoRanPAC", "Frozen backbone; least squares on random features, by truncated SVD"),
    "aper": ("aper:APER", "First-task adapters; class means of the original and the adapted features"),
    "ease": ("ease:EASE", "Adapters for each task, and a prototype of every class under each"),
    "coda-prompt": ("coda_prompt:CodaPrompt", "Frozen ViT; each image mixes a prefix from learnt components"),
    "inflora": ("inflora:InfLoRA", "A LoRA for each task, along inputs that earlier tasks hardly use"),
    "sd-lora": ("sd_lora:SDLoRA", "A LoRA for each task; earlier ones keep their direction and change size"),
    "loda": ("loda:LoDA", "A general and an isolated LoRA for each task, merged with care"),
    "slca-plus": ("slca_plus:SLCAPlus", "SLCA++: slca with one LoRA and a symmetric cross-entropy"),
    "icarl": ("icarl:ICaRL", "Herded exemplars and distillation; the nearest mean of exemplars"),
    "er-ace": ("er_ace:ERACE", "Replay, in which new images compete only among their own classes"),
    "linear": ("linear:Linear", "Frozen backbone; a linear head on cached features"),
    "linear-replay": (
        "linear_replay:LinearReplay",
        "linear, with extra steps on 2 images of each earlier task",
    ),
    "continual": ("strategies:Continual", "Pretraining: from stage A, on B only"),
    "warm-start": ("strategies:WarmStart", "Pretraining: from stage A, on A and B"),
    "cassle": ("cassle:CaSSLe", "Pretraining: continual, with BYOL and a distillation of the previous stage"),
    "retrain": ("strategies:Retrain", "Pretraining: from random weights, on A and B"),
    "a-only": ("strategies:AOnly", "Pretraining: from random weights, on A only"),
    "b-only": ("strategies:BOnly", "Pretraining: from random weights, on B only"),
}

ADD_ONS = {
    "align": ("align:Aligned", "Classifier alignment on features sampled from class Gaussians"),
}

# What `--method NAME@VERSION` runs, so that checkpoints of that version can be continued.
EARLIER = {
    "derpp@1": ("derpp:DERPlusPlus1", "Stores no logits for later classes"),
    "ranpac@1": ("ranpac:RanPAC1", "Adapters after the LayerNorm, trained through a linear head"),
}

# Raise a version when that method's numbers change, also through a method that it extends.
VERSIONS = {
    "scratch": 1,
    "joint": 1,
    "finetune": 1,
    "slow-learner": 1,
    "slca": 1,
    "ncm": 1,
    "ewc": 1,
    "lwf": 1,
    "replay": 1,
    "derpp": 2,
    "gdumb": 1,
    "bic": 1,
    "l2p": 1,
    "dualprompt": 1,
    "s-iprompts": 1,
    "ranpac": 2,
    "fecam": 1,
    "slda": 1,
    "loranpac": 1,
    "aper": 1,
    "ease": 1,
    "coda-prompt": 1,
    "inflora": 1,
    "sd-lora": 1,
    "loda": 1,
    "slca-plus": 1,
    "icarl": 1,
    "er-ace": 1,
    "linear": 1,
    "linear-replay": 1,
    "continual": 1,
    "warm-start": 1,
    "cassle": 1,
    "retrain": 1,
    "a-only": 1,
    "b-only": 1,
    "align": 1,
}
