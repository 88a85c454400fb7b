"""The device's peak memory, and a GPU's utilization."""

import resource
import shutil
import statistics
import subprocess
import sys
import threading

import torch


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10  # Bytes on macOS, else kilobytes.
    return peak / units_per_mb


class GpuUtilization:
    """The fraction of the time in which a kernel was running, as nvidia-smi reports it.

    nvidia-smi needs no cleanup: it exits when this process ends and its output pipe closes.
    """

    def __init__(self, gpu_id: str) -> None:
        self._samples: list[float] = []
        if shutil.which("nvidia-smi"):
            threading.Thread(target=self._collect_samples, args=[gpu_id], daemon=True).start()

    def read(self) -> dict[str, float]:
        """The mean since the last call, as a metric. It is empty if there was no sample."""
        samples, self._samples = self._samples, []
        return {"gpu_busy": statistics.fmean(samples)} if samples else {}

    def _collect_samples(self, gpu_id: str) -> None:
        command = [
            "nvidia-smi",
            f"--id={gpu_id}",
            "--query-gpu=utilization.gpu",
            "--format=csv,noheader,nounits",
            "--loop-ms=250",
        ]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            for line in process.stdout or ():
                if line.strip().isdigit():  # For a MIG slice of a GPU, it prints [N/A].
                    self._samples.append(int(line) / 100)
