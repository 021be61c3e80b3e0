"""How a run's arithmetic is carried out, as the user asked for it."""

from typing import Any, Literal

from pydantic import Field

from clbench.protocol.settings import Settings


class Execution(Settings):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch: int | None = Field(default=None, ge=2)
    """BatchNorm cannot train on one image."""
    deterministic: bool = False
    compile: Literal["auto", "on", "off"] = "auto"

    def recorded(self) -> dict[str, Any]:
        """The choices that make a run another run."""
        return self.model_dump(exclude_defaults=True, exclude={"compile"})
