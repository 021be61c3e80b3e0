"""The loss of every step in bf16 and compiled, against eager float32 on the CPU."""

import sys
import tempfile
from pathlib import Path

import torch
import workload

# Precision, compilation, and the largest difference that rounding explains.
VARIANTS = [("fp32", "off", 1e-3), ("bf16", "off", 5e-2), ("bf16", "on", 5e-2)]


def losses_of(device: str, precision: str, compilation: str) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        (result,) = workload.run(device, Path(folder), precision=precision, compile=compilation).results
    if result.environment.compiled != (compilation == "on"):
        sys.exit(f"With --compile {compilation}, the result says compiled={result.environment.compiled}.")
    return torch.stack(workload.losses).cpu()


def main(device: str) -> int:
    expected, agreeing = losses_of("cpu", "fp32", "off"), True
    print(f"{len(expected)} steps of tiny-vit. Largest difference from the loss in fp32 on the CPU:")
    for precision, compilation, allowed in VARIANTS:
        difference = float((losses_of(device, precision, compilation) - expected).abs().max())
        agreeing &= difference <= allowed
        name = f"{precision}, {'compiled' if compilation == 'on' else 'eager'}"
        print(f"{name:<15}{difference:.1e} (allowed: {allowed:.0e})", flush=True)
    return int(not agreeing)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
