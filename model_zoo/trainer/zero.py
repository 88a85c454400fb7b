"""DeepSpeed's ZeRO, which shards the state of the recipe's own optimizer across the ranks."""

import os
from typing import Any, cast

import torch
from torch import Tensor, nn

from .ddp import OptimizerState, Weights
from .optimizers import parameters_of
from .session import TrainContext
from .sharding import ShardedStrategy

_MAX_BUCKET_SIZE = 50_000_000
_STEP_KEY = "step"
"""Adam's step count. It is the one entry of an optimizer's state that is not sharded."""


class _AutocastNetwork(nn.Module):
    """DeepSpeed disables an autocast around its engine, so this one is inside the network."""

    def __init__(self, network: nn.Module, context: TrainContext) -> None:
        super().__init__()
        self.network = network
        self._context = context

    def forward(self, inputs: Tensor) -> Tensor:
        with self._context.autocast():
            logits: Tensor = self.network(inputs)
        return logits


class ZeroStrategy(ShardedStrategy):
    def __init__(self, network: nn.Module, context: TrainContext) -> None:
        self._deepspeed = _import_deepspeed(context.ranks.device)
        super().__init__(network, context)
        (optimizer,) = self.optimizers
        # Saved now, because DeepSpeed replaces the optimizer's parameters with flat shards.
        self._parameters = parameters_of(optimizer)
        self._engine, *_ = self._deepspeed.initialize(
            model=_AutocastNetwork(self._network, context),
            optimizer=optimizer,
            config=_deepspeed_config(context, self._parameters),
        )
        self._is_last_micro_batch = False

    def _wrap(self) -> nn.Module:
        return self._network

    def forward(self, inputs: Tensor, *, is_last: bool) -> Tensor:
        self._is_last_micro_batch = is_last
        logits: Tensor = self._engine(inputs)
        return logits

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages gradients over micro-batches, and the learner needs their sum.
        self._engine.backward(loss * self._context.accumulation_steps)
        if not self._is_last_micro_batch:
            self._engine.step()  # This only counts the micro-batch.

    def step(self) -> None:
        self._engine.step()

    def weights(self) -> Weights:
        weights = {name: tensor.cpu() for name, tensor in super().weights().items()}
        for name, parameter in self._network.named_parameters():
            if parameter.requires_grad:
                full_parameter = self._deepspeed.utils.safe_get_full_fp32_param(parameter)
                weights[name] = full_parameter.to("cpu", copy=True)
            else:
                weights[name] = self._full_network.get_parameter(name).detach().cpu()
        return weights

    def optimizer_states(self) -> list[OptimizerState]:
        first_shard = self._state_shards()[0]
        state = {
            index: self._gather_state(parameter, first_shard)
            for index, parameter in enumerate(self._parameters)
        }
        return [state]

    def load_optimizer_states(self, states: list[OptimizerState]) -> None:
        self._initialize_optimizer_state()
        shards = self._state_shards()
        device = self._context.ranks.device
        step_count = 0
        for index, saved_state in states[0].items():
            step_count = saved_state.get(_STEP_KEY, 0)  # It is the same for every parameter.
            for key, value in saved_state.items():
                if key != _STEP_KEY:
                    self._set_state(self._parameters[index], key, value.to(device).contiguous())
        for shard in shards:
            if _STEP_KEY in shard:  # SGD has no step count.
                shard[_STEP_KEY].fill_(float(step_count))

    def _state_shards(self) -> list[dict[str, Any]]:
        """This rank's shard of the optimizer state, for each parameter group."""
        state = cast(torch.optim.Optimizer, self.optimizers[0]).state
        if self._context.job.zero_stage < 3:
            # DeepSpeed 0.19 links only the first group's parameters to their state.
            zero = self._engine.optimizer
            groups = zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True)
            for parameters, shard in groups:
                self._deepspeed.utils.lazy_init_hp_params_optimizer_state(parameters, shard, state)
        return list(state.values())

    def _gather_state(self, parameter: Tensor, shard: dict[str, Any]) -> dict[str, Tensor]:
        """One parameter's full state, on the CPU. `shard` gives the keys and the step count."""
        state = {}
        for key in shard:
            if key == _STEP_KEY:
                value = shard[key]
            else:
                value = self._deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
            state[key] = value.to("cpu", copy=True)
        return state

    def _set_state(self, parameter: Tensor, key: str, full_tensor: Tensor) -> None:
        if self._context.job.zero_stage < 3:
            self._deepspeed.utils.safe_set_full_optimizer_state(parameter, full_tensor, key)
            return
        # At stage 3, that function does not allow for the padding of the last shard.
        ranks = self._context.ranks
        padding = -full_tensor.numel() % ranks.world_size
        padded = nn.functional.pad(full_tensor.flatten(), (0, padding))
        shard = padded.view(ranks.world_size, -1)[ranks.rank]
        self._deepspeed.utils.safe_set_local_optimizer_state(parameter, shard, key)

    def _initialize_optimizer_state(self) -> None:
        """An optimizer creates its state in its first step, so take one that changes no weight."""
        saved_buffers = [buffer.clone() for buffer in self._network.buffers()]
        for group in self.optimizers[0].param_groups:
            group["lr"] = 0.0
        size = self._context.job.card.preprocessing.size
        images = torch.rand(2, 3, size, size, device=self._context.ranks.device)
        accumulation_steps = self._context.accumulation_steps
        for number in range(accumulation_steps):
            logits = self.forward(images, is_last=number == accumulation_steps - 1)
            self.backward(0 * logits.float().sum())
        self.step()
        for buffer, saved_buffer in zip(self._network.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)


def _import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed is optional, and chooses its accelerator when it is imported."""
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed
    import deepspeed.ops
    import deepspeed.utils

    if device.type == "cpu":  # Otherwise it compiles an extension, which needs a C++ compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _deepspeed_config(context: TrainContext, parameters: list[Tensor]) -> dict[str, Any]:
    num_values = sum(parameter.numel() for parameter in parameters)
    bucket_size = min(_MAX_BUCKET_SIZE, num_values + num_values % 2)  # It must be even.
    user_options = context.job.deepspeed_options
    return {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed uses this only in its own reports.
        "gradient_accumulation_steps": context.accumulation_steps,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # Offloading must accept the recipe's optimizer.
        **user_options,
        "zero_optimization": {
            "reduce_bucket_size": bucket_size,
            "allgather_bucket_size": bucket_size,
            **user_options.get("zero_optimization", {}),
            "stage": context.job.zero_stage,
        },
    }
