"""What becomes of each key of a user's DeepSpeed configuration file."""

import json

import pytest

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.deepspeed import read_deepspeed_config
from pixkiln.tasks.config.parameters import TrainParameters

TYPICAL = {
    "train_batch_size": 64,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "eps": 1e-6, "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR"},
    "bf16": {"enabled": True},
    "fp16": {"enabled": False},
    "wandb": {"enabled": True},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto"},
}


def read(folder, content, **params):
    path = folder / "ds_config.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return read_deepspeed_config(TrainParameters(deepspeed_config=str(path), **params))


def test_each_key_becomes_a_parameter_reaches_the_engine_or_is_reported(tmp_path):
    config = read(tmp_path, TYPICAL)
    assert config.params.model_dump(exclude_defaults=True, exclude={"deepspeed_config"}) == {
        "strategy": "deepspeed",
        "zero_stage": 3,
        "batch_size": 64,
        "accumulation": 2,
        "optimizer": "adamw",
        "lr": 1e-3,
        "precision": "bf16",
    }
    assert config.engine_options == {
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3, "overlap_comm": True},
    }
    assert config.ignored == ["optimizer.params.eps", "scheduler.type", "wandb.enabled"]


def test_a_runs_own_parameters_override_the_file(tmp_path):
    params = read(tmp_path, TYPICAL, lr=0.5, optimizer="sgd").params
    assert (params.lr, params.optimizer, params.batch_size) == (0.5, "sgd", 64)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_is_read(tmp_path, encoding):
    text = json.dumps(TYPICAL, indent=1).replace("\n", "\r\n")
    assert read(tmp_path, text.encode(encoding)) == read(tmp_path, TYPICAL)


@pytest.mark.parametrize(
    ("content", "params", "message"),
    [
        (b"{,}", {}, "ds_config.json is not valid"),
        ({"zero_optimization": {"stage": 0}}, {}, "ds_config.json: zero_stage is 0"),
        ({"zero_optimization": True}, {}, "zero_optimization must be an object"),
        ({"optimizer": {"type": "Lamb"}}, {}, "ds_config.json: optimizer is 'lamb'"),
        (TYPICAL, {"zero_stage": 1}, "zero_stage is 1, but .* has stage 3"),
        (TYPICAL, {"strategy": "fsdp"}, "but strategy is fsdp"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(tmp_path, content, params, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, **params)
