"""The operations that are interrupted, and what each must leave behind.

Each function prepares one case on top of all earlier ones. They use no Prefect server: a command
needs none, and of a flow they call what its steps call.
"""

import hashlib
import os
import shutil
import tempfile
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.faults.injection import Case, silently
from pixkiln.deployments.backup.archive import SCRATCH_PREFIX
from pixkiln.deployments.cli.app import app
from pixkiln.tasks.config.parameters import PromoteParameters
from pixkiln.tasks.evaluation.gate import Verdict
from pixkiln.tasks.evaluation.judging import Terms
from pixkiln.tasks.labels.listing import list_labels
from pixkiln.tasks.labels.store import LabelStore
from pixkiln.tasks.orchestration.manual_promotion import Submission, decide
from pixkiln.tasks.registry import connection
from pixkiln.tasks.registry.references import resolve_model
from pixkiln.tasks.registry.registry import Registry
from pixkiln.tasks.registry.runs import Runs
from pixkiln.tasks.registry.version import TERMS_TAG, VERDICT_TAG, WEIGHTS_TAG, number_of
from pixkiln.tasks.runtime.home import home
from pixkiln.tasks.storage.store import read_file
from tests.support.images import picture, write
from tests.support.predictions import predict, rows_in
from tests.support.servers import upload
from tests.support.serving import COLOURS, colour_model

PROMOTED, LABELLED, REGISTERED = "promoted", "labelled", "registered"
"""The names of three models."""
REASON = "It was better."


def command(*arguments):
    app(list(map(str, arguments)), exit_on_error=False, print_error=False)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def new_images(rng, count):
    """Contents by name. Each is in the folder of its colour."""
    drawn = ((rng.choice(COLOURS), rng.getrandbits(48)) for _ in range(count))
    return {f"{colour}/{seed}.png": picture(seed, colour) for colour, seed in drawn}


def model_folder(store):
    folder = store.folder / "model"
    return folder if folder.exists() else colour_model(folder)


# Promotion and approval


def champions():
    versions = Registry().list_versions(PROMOTED)
    aliases = {alias: version.number for version in versions for alias in version.aliases}
    verdicts = {
        each.number: Verdict.from_json(each.tags[VERDICT_TAG])
        for each in reversed(versions)
        if VERDICT_TAG in each.tags
    }
    return {
        "champion": aliases.get("champion"),
        "history": [(change.version, change.kind) for change in Registry().history(PROMOTED)],
        "aliases": aliases,
        "verdicts": {n: (each.promoted, each.pending, each.reason) for n, each in verdicts.items()},
    }


def add_version():
    """It has no files, since a change of champion reads none."""
    mlflow = connection.client()
    connection.create_if_missing(lambda: mlflow.create_registered_model(PROMOTED))
    created = mlflow.create_model_version(PROMOTED, "s3://photos/model", tags={WEIGHTS_TAG: "a"})
    return Registry().require(PROMOTED, int(created.version))


def change_of_champion(number, kind, verdict=None, **calls):
    before = champions()
    aliases = {alias: each for alias, each in before["aliases"].items() if each != number}
    if before["champion"]:
        aliases["previous"] = before["champion"]
    after = {
        "champion": number,
        "history": [*before["history"], (number, kind)],
        "aliases": aliases | {"champion": number},
        "verdicts": before["verdicts"] | ({number: verdict} if verdict else {}),
    }
    return Case(look=champions, before=before, after=after, atomic=("champion", "history"), **calls)


def pass_the_gate(version, *, to):
    """What a train run does with a version that has won."""
    registry = Registry()
    champion = registry.find(PROMOTED, "champion")
    verdict = Verdict(promoted=to == "champion", pending=to == "pending", reason=REASON)
    tags = {VERDICT_TAG: verdict.to_json(), TERMS_TAG: Terms(number_of(champion)).to_json()}
    assert registry.promote(version, champion, to=to, tags=tags, reason=REASON)


def register(store, rng):
    def look():
        with tempfile.TemporaryDirectory() as scratch:
            versions = Registry().list_versions(REGISTERED)
            newest = [Registry().fetch_model_folder(each, Path(scratch)) for each in versions[:1]]
            weights = [sha256((folder / "weights.pt").read_bytes()) for folder in newest]
        return {"runs": [version.run_id for version in versions], "weights": weights}

    model, before = model_folder(store), look()
    job = {"job_key": f"{rng.getrandbits(48)}", "title": "job", "parameters": {}, "tags": {}}
    run_id = Runs().open(model=REGISTERED, artifact_root=None, **job)
    weights = sha256((model / "weights.pt").read_bytes())
    return Case(
        run=lambda: Registry().register(REGISTERED, run_id, model=model, files=[], tags={}),
        look=look,
        before=before,
        after={"runs": [run_id, *before["runs"]], "weights": [weights]},
        atomic=("runs", "weights"),
    )


def gate(store, rng):
    version = add_version()
    run = partial(pass_the_gate, version, to="champion")
    return change_of_champion(version.number, "gate", (True, False, REASON), run=run)


def promote(store, rng):
    number = add_version().number
    return change_of_champion(number, "manual", run=lambda: command("promote", PROMOTED, number))


def roll_back(store, rng):
    """As a run of promote/version, whose retry must not roll back again."""
    while "previous" not in (aliases := champions()["aliases"]):
        pass_the_gate(add_version(), to="champion")
    params, time = PromoteParameters(name=PROMOTED, version="previous"), datetime.now(UTC)

    def run(is_retry=False):
        decide(params, has_prefect=False, run=Submission(time=time, is_retry=is_retry))

    return change_of_champion(aliases["previous"], "rollback", run=run, retry=partial(run, True))


def approve(store, rng):
    version = add_version()
    pass_the_gate(version, to="pending")
    run = partial(command, "promote", PROMOTED, "pending", "--by", "QA")
    verdict = (True, False, f"Approved by QA. {REASON}")
    return change_of_champion(version.number, "approval", verdict, run=run)


def decline(store, rng):
    def look():
        state = champions()
        return state | {"waits": "pending" in state["aliases"]}

    version = add_version()
    pass_the_gate(version, to="pending")
    before = look()
    aliases = before["aliases"] | {"challenger": version.number}
    del aliases["pending"]
    verdicts = before["verdicts"] | {version.number: (False, False, "Declined by QA.")}
    return Case(
        run=lambda: command("promote", PROMOTED, "pending", "--decline", "--by", "QA"),
        look=look,
        before=before,
        after=before | {"waits": False, "aliases": aliases, "verdicts": verdicts},
        atomic=("champion", "history", "waits"),
    )


# Labels


def labels():
    store = LabelStore(LABELLED)
    history = store.read()
    listed = list_labels(LABELLED).labels if history.batches else []
    copies = store.files(history.images.keys(), history).values()
    return {
        "labels": sorted((each["sha256"], each["label"], each["state"]) for each in listed),
        "copies": sorted(sha256(read_file(copy)) for copy in copies),
        "batches": len(history.batches),
    }


def add_labels(store, rng):
    images, before = new_images(rng, 12), labels()
    folder = write(store.folder / f"labels-{rng.getrandbits(48)}", images)
    added = [(sha256(image), Path(name).parent.name, "current") for name, image in images.items()]
    after = {
        "labels": sorted(before["labels"] + added),
        "copies": sorted(before["copies"] + [digest for digest, _, _ in added]),
        "batches": before["batches"] + 1,
    }
    run = partial(command, "labels", "add", LABELLED, folder, "--by", "QA")
    return Case(run=run, look=labels, before=before, after=after, atomic=tuple(after))


def undo_labels(store, rng):
    def valid_batches():
        return [batch for batch in LabelStore(LABELLED).read().valid if batch.labels]

    if not valid_batches():
        with silently():
            add_labels(store, rng).run()
    batch, before = rng.choice(valid_batches()), labels()
    withdrawn = {label.sha256 for label in batch.labels}
    rows = [
        (digest, label, "withdrawn" if digest in withdrawn else state)
        for digest, label, state in before["labels"]
    ]
    after = before | {"labels": rows, "batches": before["batches"] + 1}
    run = partial(command, "labels", "undo", LABELLED, batch.id, "--by", "QA")
    return Case(run=run, look=labels, before=before, after=after, atomic=tuple(after))


# Appending


def append(output_name, store, rng):
    """The inbox gets new images. Some of the earlier ones stay in it."""
    images, inbox = new_images(rng, 20), f"inbox-{Path(output_name).stem}"
    if store.s3:
        root = "s3://photos"
        for key in s3_keys(store, f"{inbox}/")[::2]:
            store.s3.delete_object(Bucket="photos", Key=key)
        upload(store.s3, images, f"{inbox}/")
    else:
        root = store.folder
        for path in sorted(root.glob(f"{inbox}/*/*"))[::2]:
            path.unlink()
        write(root / inbox, images)

    def look():
        with tempfile.TemporaryDirectory() as scratch:
            folder = download(store, output_name, Path(scratch)) if store.s3 else store.folder
            output = folder / output_name
            files = [output] if output.is_file() else output.glob("[!._]*.parquet")
            rows = [row for file in files for row in rows_in(file)]
        return {"rows": sorted((row["sha256"], row["label"]) for row in rows)}

    def run():
        model = resolve_model(str(folder))
        predict(model, f"{root}/{inbox}", f"{root}/{output_name}", append=True)

    folder, before = model_folder(store), look()
    added = [(sha256(image), Path(name).parent.name) for name, image in images.items()]
    after = {"rows": sorted(before["rows"] + added)}
    return Case(run=run, look=look, before=before, after=after, atomic=("rows",))


def append_to_file(store, rng):
    return append("rows.csv", store, rng)


def append_to_folder(store, rng):
    return append("parts/", store, rng)


def s3_keys(store, prefix):
    pages = store.s3.get_paginator("list_objects_v2").paginate(Bucket="photos", Prefix=prefix)
    return [item["Key"] for page in pages for item in page.get("Contents", ())]


def download(store, output_name, folder):
    """The output without its sidecar."""
    for key in s3_keys(store, output_name):
        if output_name in (key, f"{key.rpartition('/')[0]}/"):
            write(folder, {key: store.s3.get_object(Bucket="photos", Key=key)["Body"].read()})
    return folder


# Backups


def contents_of_home():
    own = {path.name: sha256(path.read_bytes()) for path in home().glob("own/*")}
    return {"champions": champions(), "labels": labels(), "own files": own}


def in_home(folder, function, *arguments):
    with mock.patch.dict(os.environ, PIXKILN_HOME=str(folder)):
        return function(*arguments)


def change_the_home(store, rng):
    pass_the_gate(add_version(), to="champion")
    write(home() / "own", {f"{rng.randrange(4)}.bin": rng.randbytes(2**21)})
    if not labels()["batches"]:
        with silently():
            add_labels(store, rng).run()


def drafts_in(*folders):
    return [path.name for folder in folders for path in folder.glob(f"{SCRATCH_PREFIX}*")]


def back_up(store, rng):
    """It replaces the last backup. What a backup holds is seen by restoring it."""
    file = store.folder / "backups/home.tar"

    def look():
        held = None
        if file.exists():
            with tempfile.TemporaryDirectory() as scratch, silently():
                in_home(Path(scratch, "home"), command, "restore", file)
                held = in_home(Path(scratch, "home"), contents_of_home)
        return {"held": held, "drafts": drafts_in(file.parent), "home": contents_of_home()}

    change_the_home(store, rng)
    before = look()
    after = before | {"held": before["home"], "drafts": []}
    run = partial(command, "backup", file)
    return Case(run=run, look=look, before=before, after=after, atomic=("held", "home"))


def restore(store, rng):
    """Half of the homes have a settings file, and so cannot appear in one rename."""
    file, parent = store.folder / "restored.tar", store.folder / "restored"
    change_the_home(store, rng)
    with silently():
        command("backup", file)
    shutil.rmtree(parent, ignore_errors=True)
    target = parent / f"home-{rng.getrandbits(48)}"
    has_settings = rng.random() < 0.5
    if has_settings:
        write(target, {"pixkiln.toml": b""})

    def look():
        is_there = (target / "mlflow").exists() and not (target / ".restored").exists()
        held = in_home(target, contents_of_home) if is_there else None
        return {"held": held, "drafts": drafts_in(parent, target)}

    return Case(
        run=partial(in_home, target, command, "restore", file),
        look=look,
        before={"held": None},
        after={"held": contents_of_home(), "drafts": []},
        atomic=("held",),
    )


def on_both_stores(*operations):
    kinds = (("served", "outage"), ("local", "kill"), ("served", "kill"))
    return [(operation, *kind) for kind in kinds for operation in operations]


FAMILIES = {
    "promotion": on_both_stores(register, gate, promote, roll_back),
    "approval": on_both_stores(approve, decline),
    "labels": on_both_stores(add_labels, undo_labels),
    "appending": on_both_stores(append_to_file, append_to_folder),
    "backup": [(back_up, "local", "kill"), (restore, "local", "kill")],
}
