"""What the machine is doing: its memory, and how busy a GPU is."""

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
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


class BusyGauge:
    """The share of the time in which a kernel ran, from nvidia-smi, which ends with its reader."""

    def __init__(self, gpu: str) -> None:
        self._samples: list[float] = []
        if shutil.which("nvidia-smi"):
            threading.Thread(target=self._listen, args=[gpu], daemon=True).start()

    def _listen(self, gpu: str) -> None:
        question = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=250"
        with subprocess.Popen(
            ["nvidia-smi", f"--id={gpu}", *question],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as answers:
            for line in answers.stdout or ():
                if line.strip().isdigit():  # A slice of a GPU answers [N/A].
                    self._samples.append(int(line) / 100)

    def read(self) -> dict[str, float]:
        """The mean since the last reading, if there was a sample."""
        samples, self._samples = self._samples, []
        return {"gpu_busy": statistics.fmean(samples)} if samples else {}
