"""The shell commands that submit, find and cancel one attempt. They run in the job's folder.

`submission-N/` is made just before sbatch runs, and holds its output. So an attempt is submitted
once at most, whatever squeue shows.
"""

import re
import shlex

from pixkiln.tasks._launch.launcher import Handle

NOT_FOUND_STATE = "FORGOTTEN"
"""This stands for the state of a job that neither squeue nor sacct knows."""

_JOB_ID = re.compile(rb"^(\d+)(;\S+)?$", re.MULTILINE)
# A profile can set default filters, such as SQUEUE_PARTITION, which would hide the job.
_UNSET_FILTERS = "unset ${!SQUEUE_@} ${!SACCT_@} ${!SCANCEL_@}"


def submit_once(handle: Handle) -> str:
    """Prints sbatch's output, which is empty while an earlier call's sbatch is still running."""
    folder = _submission_folder(handle)
    return (
        f"if mkdir {folder} 2>/dev/null; then "
        f"{handle['command']} >{folder}/output 2>{folder}/error || touch {folder}/refused; fi; "
        f"if [ -e {folder}/refused ]; then cat {folder}/error {folder}/output >&2; exit 1; fi; "
        f"cat {folder}/output"
    )


def parse_job_id(output: bytes) -> str | None:
    """sbatch prints "ID" or "ID;CLUSTER". A site's plug-in may print other lines around that."""
    matches = _JOB_ID.findall(output)
    return matches[-1][0].decode() if matches else None


def print_state(handle: Handle, clusters: str | None) -> str:
    """Prints "STATE|REASON", or only the state if the job has left squeue."""
    name = f"--name={handle['job_name']}"
    # --all adds hidden partitions. It also adds a federation's revoked copies of the job.
    squeue = f"squeue --noheader --all --states=all ${{where:---federation}} {name} -o '%T|%r'"
    sacct = f"sacct -nXP -S now-30days $where {name} -o State"
    steps = [
        _prepare(handle, clusters),
        f"listed=$({squeue}) && missing= || missing='UNKNOWN|no answer'",
        """found=$(echo "$listed" | grep '|' | grep -v ^REVOKED)""",
        "found=${found:-$missing}",
        f'[ -n "$found" ] || found=$({sacct} 2>/dev/null | grep -v ^REVOKED)',
        f'echo "${{found:-{NOT_FOUND_STATE}}}" | tail -n 1',
    ]
    return "; ".join(steps)


def cancel(handle: Handle, clusters: str | None) -> str:
    return f"{_prepare(handle, clusters)}; scancel $where --name={handle['job_name']}"


def _prepare(handle: Handle, clusters: str | None) -> str:
    """Sets `$where` to the flag for the clusters that may have the job, or to nothing.

    Without `clusters`, sbatch's output decides, because SBATCH_CLUSTERS also moves a job.
    """
    output = f"{_submission_folder(handle)}/output"
    from_output = f"$(sed -n 's/^[0-9][0-9]*;//p' {output} 2>/dev/null)"
    names = shlex.quote(clusters) if clusters else from_output
    return f"{_UNSET_FILTERS}; names={names}; where=${{names:+--clusters=$names}}"


def _submission_folder(handle: Handle) -> str:
    return f"submission-{handle['attempt']}"
