"""Loading a model into ONNX Runtime."""

import os
from pathlib import Path
from typing import Any

_LOG_ERRORS_ONLY = 3


def open_session(model: Path | bytes, threads: int = 1) -> Any:
    """A session on the CPU. Each call of its `run` computes on `threads` threads."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # Reads the variable above.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_ERRORS_ONLY
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
