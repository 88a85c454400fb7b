"""DeepSpeed's ZeRO, over the recipe's own optimizer."""

import os
from typing import Any, cast

import torch
from torch import Tensor, nn

from .replicated import OptimizerState, Sharded, Terms, Weights, parameters_of

_MOST_BUCKET = 50_000_000
_STEP = "step"


class _Autocast(nn.Module):
    """DeepSpeed switches off an autocast that is outside it."""

    def __init__(self, network: nn.Module, terms: Terms) -> None:
        super().__init__()
        self.network, self._terms = network, terms

    def forward(self, inputs: Tensor) -> Tensor:
        with self._terms.autocast():
            logits: Tensor = self.network(inputs)
        return logits


class Zero(Sharded):
    def __init__(self, network: nn.Module, terms: Terms) -> None:
        on_cpu = terms.ranks.device.type == "cpu"
        os.environ["DS_ACCELERATOR"] = terms.ranks.device.type
        import deepspeed
        import deepspeed.ops
        import deepspeed.utils

        if on_cpu:  # Or it would compile an extension, and need a C++ compiler.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        super().__init__(network, terms)
        (optimizer,), self._tools = self.optimizers, deepspeed.utils
        self._parameters = parameters_of(optimizer)  # DeepSpeed swaps them for flat shares.
        total = sum(parameter.numel() for parameter in self._parameters)
        bucket = min(_MOST_BUCKET, total + total % 2)  # It must be even.
        self._engine, *_ = deepspeed.initialize(
            model=_Autocast(self._network, terms),
            optimizer=optimizer,
            config={
                "train_micro_batch_size_per_gpu": 1,  # Used only for its own reports.
                "gradient_accumulation_steps": terms.passes,
                "gradient_clipping": 0,
                "zero_allow_untested_optimizer": True,
                "zero_optimization": {
                    "stage": terms.job.zero_stage,
                    "reduce_bucket_size": bucket,
                    "allgather_bucket_size": bucket,
                },
            },
        )
        self._last = False

    def _wrap(self) -> nn.Module:
        return self._network

    def forward(self, inputs: Tensor, *, last: bool) -> Tensor:
        self._last = last
        logits: Tensor = self._engine(inputs)
        return logits

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self._terms.passes)  # It takes the mean of the passes.
        if not self._last:
            self._engine.step()  # Only counts the pass.

    def step(self) -> None:
        self._engine.step()

    def weights(self) -> Weights:
        weights = {name: tensor.cpu() for name, tensor in super().weights().items()}
        for name, parameter in self._network.named_parameters():
            if parameter.requires_grad:
                weights[name] = self._tools.safe_get_full_fp32_param(parameter).to("cpu", copy=True)
            else:
                weights[name] = self._copy.get_parameter(name).detach().cpu()
        return weights

    def _shares(self) -> list[dict[str, Any]]:
        """This rank's optimizer state, for each group of parameters."""
        state, zero = cast(torch.optim.Optimizer, self.optimizers[0]).state, self._engine.optimizer
        if self._terms.job.zero_stage < 3:  # DeepSpeed 0.19 links only the first group's state.
            for group in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
                self._tools.lazy_init_hp_params_optimizer_state(*group, state)
        return list(state.values())

    def optimizer_states(self) -> list[OptimizerState]:
        def whole(parameter: Tensor, key: str, share: Tensor) -> Tensor:
            found = (
                share if key == _STEP else self._tools.safe_get_full_optimizer_state(parameter, key)
            )
            return found.to("cpu", copy=True)

        kinds = self._shares()[0]
        return [
            {
                n: {key: whole(parameter, key, share) for key, share in kinds.items()}
                for n, parameter in enumerate(self._parameters)
            }
        ]

    def load_optimizer_states(self, states: list[OptimizerState]) -> None:
        self._step_on_the_spot()
        shares = self._shares()
        for n, values in states[0].items():
            parameter = self._parameters[n]
            for key, value in values.items():
                if key != _STEP:
                    self._overwrite(parameter, key, value.to(self._terms.ranks.device).contiguous())
        for share in shares:
            if _STEP in share:
                share[_STEP].fill_(float(values[_STEP]))

    def _overwrite(self, parameter: Tensor, key: str, whole: Tensor) -> None:
        if self._terms.job.zero_stage < 3:
            self._tools.safe_set_full_optimizer_state(parameter, whole, key)
            return
        ranks = self._terms.ranks  # DeepSpeed's own call forgets that the last share is padded.
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks.count))
        share = padded.view(ranks.count, -1)[ranks.rank]
        self._tools.safe_set_local_optimizer_state(parameter, share, key)

    def _step_on_the_spot(self) -> None:
        """An optimizer has no state to overwrite before its first step. This one moves nothing."""
        buffers = [buffer.clone() for buffer in self._network.buffers()]
        for group in self.optimizers[0].param_groups:
            group["lr"] = 0.0
        size, passes = self._terms.job.card.preprocessing.size, self._terms.passes
        images = torch.rand(2, 3, size, size, device=self._terms.ranks.device)
        for number in range(passes):
            self.backward(0 * self.forward(images, last=number == passes - 1).float().sum())
        self.step()
        for buffer, kept in zip(self._network.buffers(), buffers, strict=True):
            buffer.copy_(kept)
