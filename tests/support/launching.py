"""Hand-made jobs on any target."""

from pixkiln.model_zoo._job import JobSpec
from pixkiln.tasks._config.settings import JobSettings, Settings
from pixkiln.tasks._launch.backends.registry import launcher_for
from pixkiln.tasks._launch.jobs import Job, JobRecord
from pixkiln.tasks._launch.launcher import ResourceRequest
from pixkiln.tasks._launch.staging import write_code
from pixkiln.tasks._launch.supervisor import Supervisor
from tests.support.jobs import events_in, make_job


def launcher(table):
    return launcher_for(Settings(targets={"test": table}).target("test"))


def staged(folder, **changes):
    write_code(make_job(folder, **changes))
    return Job("job", JobRecord(settings={}), folder)


def begin(job, by):
    job.record.attempts += 1
    job.record.handle = by.plan(job, ResourceRequest())
    by.start(job.record.handle)
    return job.record.handle


def logged(job, kind):
    return events_in(job.log().read_text(), kind) if job.log().exists() else []


def see_through(job, table, on_event=lambda _: None, **shape):
    job.record.target = table
    Supervisor(
        job=job,
        launcher=launcher(table),
        spec=JobSpec.read(job.folder),
        shape=ResourceRequest(**shape),
        policy=JobSettings(preemption_retries=1),
        on_event=on_event,
        is_cancelled=lambda: False,
    ).run()
