"""Deciding when and how to compile the training step."""

from typing import Any

from .._job import JobSpec

_STEPS_BEFORE_TIMING = 20
"""The first steps are slow, so the decision does not time them."""
_MIN_SECONDS_FOR_INDUCTOR = 600
_MIN_SECONDS_FOR_CUDA_GRAPHS = 60
"""CUDA graphs alone need only a trace of the network. They save the launch of each kernel."""

CompileOptions = dict[str, Any]
"""Arguments for `torch.compile`."""


class CompilePlanner:
    """Every rank has one and gives it the same numbers, so all ranks decide alike."""

    def __init__(self, job: JobSpec, first_step: int, accumulation_steps: int) -> None:
        self._mode = job.recipe.compile if job.strategy == "ddp" else "never"
        self._is_undecided = self._mode == "auto" and job.use_gpu
        self._first_step = first_step
        # A graph writes its gradients to fixed memory, so it would overwrite accumulated ones.
        self._allows_cuda_graphs = job.use_gpu and accumulation_steps == 1

    def at_start(self) -> CompileOptions | None:
        return self._inductor() if self._mode == "always" else None

    def after_timing(self, timed_from_step: int, seconds_left: float) -> CompileOptions | None:
        """`seconds_left` is what the rest of the run would take uncompiled. It decides once."""
        if not self._is_undecided or timed_from_step < self._first_step + _STEPS_BEFORE_TIMING:
            return None
        self._is_undecided = False
        if seconds_left > _MIN_SECONDS_FOR_INDUCTOR:
            return self._inductor()
        if seconds_left > _MIN_SECONDS_FOR_CUDA_GRAPHS and self._allows_cuda_graphs:
            return {"backend": "cudagraphs"}
        return None

    def _inductor(self) -> CompileOptions:
        return {"mode": "reduce-overhead" if self._allows_cuda_graphs else "default"}
