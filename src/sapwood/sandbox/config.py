"""The recipe's `[sandbox]` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sapwood.settings import Config


class SandboxConfig(Config):
    """Chooses how code that the model wrote is isolated, and limits what each job may use."""

    backend: Literal["auto", "bubblewrap", "landlock", "none"] = "auto"  # "auto" never picks "none".
    seconds: float = Field(default=10.0, gt=0, le=86_400)  # Wall time, counted from when the code starts.
    memory_mb: int = Field(default=1024, ge=64, le=2**30)  # The address space of each process.
    processes: int = Field(default=16, ge=1, le=4096)  # How many may run at once, including the first.
    file_mb: int = Field(default=16, ge=1, le=2**30)  # The size of one file.
    output_bytes: int = Field(default=1_000_000, ge=1)  # This much of stdout is kept, and as much of stderr.
    workers: int | None = Field(default=None, ge=1)  # Jobs at once. The default is one for each usable core.

    @model_validator(mode="after")
    def _processes_need_isolation(self) -> Self:
        if self.backend == "none" and self.processes != type(self).model_fields["processes"].default:
            raise ValueError('`processes` cannot be limited with `backend = "none"`')
        return self
