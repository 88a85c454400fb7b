"""One Weights & Biases run for each job, however often the job is resumed."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from pixkiln.model_zoo.atomic import write_json


class WandbRun:
    def __init__(
        self, project: str, run_id: str, title: str, config: dict[str, Any], job_folder: Path
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb  # Optional, and slow to import.

        self._run = wandb.init(
            project=project,
            id=run_id,
            name=title,
            resume="allow",
            config=config,
            dir=os.environ.get("WANDB_DIR") or job_folder,
            # System statistics would be this machine's, which may not be the one that trains.
            settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True),
        )
        # W&B's built-in step counter would drop the points that arrive late.
        self._run.define_metric("*", step_metric="step")
        self._sent_file = job_folder / "wandb-sent.json"
        self._last_sent_step: dict[str, int] = {}
        if self._sent_file.exists():
            self._last_sent_step = json.loads(self._sent_file.read_bytes())

    def log_new_points(self, curves: dict[str, dict[int, float]]) -> None:
        """`curves` has each metric's values by step, including those that were sent before."""
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for name, curve in curves.items():
            last_sent = self._last_sent_step.get(name, -1)
            for step, value in curve.items():
                if step > last_sent:
                    rows[step][name] = value
            self._last_sent_step[name] = max(curve)
        for step in sorted(rows):
            self._run.log({"step": step, **rows[step]})
        write_json(self._sent_file, self._last_sent_step)

    def finish(self, summary: dict[str, float], *, succeeded: bool) -> None:
        self._run.summary.update(summary)
        self._run.finish(0 if succeeded else 1)
