"""AutoGluon's MultiModalPredictor, on a budget of CPU time.

The preset is `medium_quality`, a MobileNetV3. The default one, CAFormer-B36, needs a hundred times
the arithmetic, and would not finish an epoch.
"""

import json
from time import process_time
from unittest.mock import patch

import pandas as pd
from autogluon.multimodal import MultiModalPredictor
from autogluon.multimodal.learners import BaseLearner
from lightning import Callback

from benchmarks.quality_peers import (
    argument_parser,
    likeliest,
    training_images,
    unlabelled_images,
    warmup_cosine,
    write_predictions,
)

PRESET = "medium_quality"
HYPERPARAMETERS = {
    # The preset's 128 would leave five steps to an epoch.
    "env.batch_size": 16,
    "env.per_gpu_batch_size": 16,
    "env.inference_batch_size_ratio": 1,
    # The clock counts only this process.
    "env.num_workers": 0,
    "env.num_workers_inference": 0,
    "optim.val_check_interval": 1.0,
    # The budget ends the run.
    "optim.max_epochs": 1000,
    "optim.patience": 1000,
}
# After the last step it validates, and again for each of the three checkpoints that it averages.
FINAL_VALIDATIONS = 4
SAVING_SECONDS = 4


class CpuBudget(Callback):
    """Ends AutoGluon's learning-rate schedule when just enough CPU time is left to predict.

    Its own `time_limit` counts wall time, leaves out the start and the end, and cuts the schedule
    off at a high learning rate.
    """

    def __init__(self, cpu_seconds, test_images):
        self.cpu_seconds = cpu_seconds
        self.test_images = test_images
        self.epochs = 0

    def on_validation_start(self, trainer, module):
        """Lightning also validates on two batches before the first step."""
        self.validation_start = process_time()
        self.validated = 0

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.validated += len(batch[module.model.label_key])
        pace = (process_time() - self.validation_start) / self.validated
        images = FINAL_VALIDATIONS * len(trainer.val_dataloaders.dataset) + self.test_images
        self.deadline = self.cpu_seconds - images * pace - SAVING_SECONDS

    def on_train_start(self, trainer, module):
        self.start = process_time()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        progress = (process_time() - self.start) / max(self.deadline - self.start, 1)
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = group["initial_lr"] * warmup_cosine(progress)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.epochs += 1 / trainer.num_training_batches
        if process_time() >= self.deadline:
            trainer.should_stop = True


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--cpu-seconds", type=float, required=True)
    parser.add_argument("--hyperparameters", type=json.loads, default={}, help="more, as JSON")
    arguments = parser.parse_args()
    paths = training_images(arguments.folder)
    train = pd.DataFrame({"image": map(str, paths), "label": [path.parent.name for path in paths]})
    test = pd.DataFrame({"image": map(str, unlabelled_images(arguments.folder))})
    budget = CpuBudget(arguments.cpu_seconds, len(test))
    own_callbacks = BaseLearner.get_callbacks_per_run

    def with_budget(learner, **options):
        callbacks = own_callbacks(learner, **options)
        return [*callbacks, budget] if options.get("is_train", True) else callbacks

    predictor = MultiModalPredictor(
        label="label",
        eval_metric="accuracy",
        presets=PRESET,
        path=str(arguments.folder / "model"),
        enable_progress_bar=False,
    )
    with patch.object(BaseLearner, "get_callbacks_per_run", with_budget):  # `fit` takes none.
        predictor.fit(train, hyperparameters=HYPERPARAMETERS | arguments.hyperparameters)
    probabilities = predictor.predict_proba(test)
    changes = [f"{key}={value}" for key, value in arguments.hyperparameters.items()]
    method = ", ".join([PRESET, *changes, f"{budget.epochs:.1f} epochs"])
    rows = likeliest(list(probabilities.columns), probabilities.to_numpy())
    write_predictions(arguments.folder, method, rows)


if __name__ == "__main__":
    main()
