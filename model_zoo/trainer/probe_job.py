"""A probe's job: compute the features, fit the head, and perhaps fine-tune from there."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from ..atomic import atomic_file
from ..images.packs import PackedImages, find_copies
from ..job import HELD_OUT_FILE, PROBE_ROWS, TRAIN_ROWS, VAL_ROWS
from ..networks.detector import Detector
from ..networks.heads import set_head
from ..networks.local import LocalNet
from ..probe.features import Extractor, Features, FeatureSample
from ..probe.fitting import FittedProbe, ProbeData, fit_probe
from ..probe.local_head import MapExtractor, fit_local_head
from ..probe.memory_bank import PatchExtractor, fit_detector
from ..probe.scenes import folds_by_scene
from .feature_extraction import SharedExtraction, restore
from .inputs import starting_network
from .loop import Trainer, WarmHead
from .progress import DivergedError
from .ranks import Ranks
from .session import Outcome, Session, compute_dtype, precision_in, write_outputs

_HEARTBEAT_SECONDS = 1.0
_EXTRACTORS: dict[type, type[Extractor]] = {Detector: PatchExtractor, LocalNet: MapExtractor}


class _StoppedError(Exception):
    pass


def run_probe_job(session: Session) -> bool:
    """Return True if the job finished, and False if it stopped early on request."""
    ranks = session.ranks
    checkpoint = session.load_checkpoint()
    resumed_from_step = 0
    stored = ranks.broadcast(checkpoint.get("probe") if checkpoint else None)
    if stored:
        probe = FittedProbe(**stored)
    else:
        session.earlier_seconds = ranks.broadcast(checkpoint["seconds"] if checkpoint else 0.0)
        try:
            probe, resumed_from_step = _fit(session, checkpoint)
        except _StoppedError:
            ranks.barrier()
            return False
    del checkpoint

    outcome = Outcome(
        steps=probe.steps,
        steps_per_epoch=1,
        kept_epoch=0,
        validation=probe.scores,
        resumed_from_step=resumed_from_step,
    )
    if stored or _can_fine_tune(session, probe):
        assert probe.train_head is not None
        warm_head = WarmHead(weights=probe.train_head, steps=probe.steps, state=vars(probe))
        trainer = Trainer(session, warm_head)
        try:
            if not trainer.train():
                return False
        except DivergedError as error:
            session.note(f"Fine-tuning ended early. {error}")
        tuned = trainer.outcome()
        if _prefers_fine_tuned(session, probe, tuned):
            (session.folder / HELD_OUT_FILE).unlink(missing_ok=True)
            trainer.finish()
            return True
        resumed_from_step = tuned.resumed_from_step or resumed_from_step
        outcome = replace(outcome, steps=tuned.steps, resumed_from_step=resumed_from_step)

    if ranks.is_first:
        _write_probe(session, probe, outcome)
    ranks.barrier()
    return True


def _fit(session: Session, checkpoint: dict[str, object] | None) -> tuple[FittedProbe, int]:
    """The fitted probe, on every rank, and the number of images that the checkpoint had."""
    folder, job, ranks = session.folder, session.job, session.ranks
    train_rows = np.load(folder / TRAIN_ROWS)
    image_rows = np.concatenate([train_rows, np.load(folder / VAL_ROWS)])
    rows = np.load(folder / PROBE_ROWS)
    packs = [folder / pack for pack in job.packs]
    new_images = PackedImages(packs, image_rows[~rows["is_cached"]], job.card.preprocessing)
    network = starting_network(folder, job, ranks.device)
    dtype = compute_dtype(job, ranks, ranks.broadcast(precision_in(checkpoint)))
    extractor = _EXTRACTORS.get(type(network), Extractor)(network, job.card, ranks.device, dtype)

    features = Features(folder, rows["is_cached"], extractor.width) if ranks.is_first else None
    done = ranks.broadcast(0 if features is None else restore(features, checkpoint))
    if done:
        session.note(f"Resuming: the checkpoint has the features of {done:,} images.")
    if not SharedExtraction(session, extractor, new_images).run(features, done):
        raise _StoppedError
    if features is None:
        _wait_for_first_rank(session)
        return FittedProbe(**ranks.broadcast({})), done

    features.new.flush()
    session.note(f"Fitting the head to the features of {len(features):,} images.")
    heartbeat = _Heartbeat(session, len(new_images))
    labels = image_rows["label"].astype(np.int64)
    data = ProbeData(
        features=features,
        labels=torch.from_numpy(labels).to(ranks.device),
        rows=rows,
        num_train=len(train_rows),
        embedding_width=extractor.embedding_width,
        copies=find_copies(image_rows),
        class_token_width=extractor.class_token_width,
    )
    probe = _fit_head(session, extractor, data, heartbeat)
    scored = rows[probe.held_out["images"].numpy()]
    probe.held_out["logit_groups"] = torch.from_numpy(scored["group"].copy())
    probe.held_out["folds"] = torch.from_numpy(scored["fold"].copy())
    _vote(ranks, stop=False, fitted=True)
    ranks.broadcast(vars(probe))
    _report(session, probe)
    return probe, done


def _fit_head(
    session: Session, extractor: Extractor, data: ProbeData, heartbeat: "_Heartbeat"
) -> FittedProbe:
    """This also moves the shots of a scene into one fold, in `data.rows`."""
    job, rows, features = session.job, data.rows, data.features
    if isinstance(extractor, PatchExtractor):
        return fit_detector(data, job.card.bank_size, job.recipe.seed, heartbeat)
    labels = data.labels.cpu().numpy()
    if isinstance(extractor, MapExtractor):
        embeddings = FeatureSample(features, np.arange(len(rows)), width=data.embedding_width)
        rows["fold"] = folds_by_scene(embeddings, labels, rows, heartbeat)
        return fit_local_head(data, embeddings, session.objective, job.recipe, heartbeat.progress)
    rows["fold"] = folds_by_scene(features, labels, rows, heartbeat)
    return fit_probe(data, session.objective, job.recipe, heartbeat, heartbeat.show)


class _Heartbeat:
    """While the first rank fits the head, it keeps the flow and the other ranks from timing out."""

    def __init__(self, session: Session, step: int) -> None:
        self._session = session
        self._step = step
        self._next_time = 0.0

    def __call__(self) -> None:
        if time.monotonic() < self._next_time:
            return
        self._next_time = time.monotonic() + _HEARTBEAT_SECONDS
        self._session.ranks.emit_from_first("pulse", step=self._step)
        _vote(self._session.ranks, stop=self._session.stop.requested, fitted=False)

    def show(self, done: int, total: int) -> None:
        self._session.ranks.emit_from_first("fitting", done=done, total=total)

    def progress(self, done: int, total: int) -> None:
        """A beat that also shows the fit's progress. It may be called at every step."""
        if time.monotonic() >= self._next_time:
            self.show(done, total)
        self()


def _wait_for_first_rank(session: Session) -> None:
    while not _vote(session.ranks, stop=session.stop.requested, fitted=False):
        pass


def _vote(ranks: Ranks, *, stop: bool, fitted: bool) -> bool:
    """Whether the head is fitted. If it is not, and a rank wants to stop, all of them raise."""
    stop_votes, is_fitted = ranks.sum(torch.tensor([int(stop), int(fitted)])).tolist()
    if stop_votes and not is_fitted:
        raise _StoppedError
    return bool(is_fitted)


def _report(session: Session, probe: FittedProbe) -> None:
    if probe.scores is None:
        return
    choice = f" chose the L2 penalty {probe.penalty:g}" if probe.penalty else ""
    session.note(
        f"Cross-validation{choice}: held-out accuracy "
        f"{probe.scores['accuracy']:.2%}, macro-F1 {probe.scores['macro_f1']:.2%}."
    )
    values = {f"cv_{name}": value for name, value in probe.scores.items()}
    values |= {f"probe_val_{name}": value for name, value in (probe.val_scores or {}).items()}
    session.ranks.emit_from_first("metrics", step=probe.steps, values=values)


def _can_fine_tune(session: Session, probe: FittedProbe) -> bool:
    if session.job.recipe.head_only:
        return False
    if probe.val_scores is None:
        session.note("No fine-tuning, because there are no validation images to judge it by.")
        return False
    limit = session.job.time_limit_seconds
    if session.ranks.any(limit is not None and session.seconds() >= limit):
        session.note("No fine-tuning, because the time is used up.")
        return False
    if limit is not None and _score_to_beat(session, probe.val_scores) >= 1:
        session.note(
            "No fine-tuning, because the probe makes too few mistakes on the validation images to "
            "show a gain. A larger validation split might."
        )
        return False
    return True


def _score_to_beat(session: Session, val_scores: dict[str, float]) -> float:
    """The best of several epochs looks better than it is, so it must win by a standard error.

    That is Agresti and Coull's, because the plain one shrinks to one image near a perfect score.
    """
    score = val_scores[session.job.recipe.metric]
    num_images = len(np.load(session.folder / VAL_ROWS))
    _, sizes = np.unique(
        np.load(session.folder / PROBE_ROWS)["group"][-num_images:], return_counts=True
    )
    effective_groups = num_images**2 / (sizes**2).sum()
    adjusted = (score * effective_groups + 2) / (effective_groups + 4)
    return score + math.sqrt(adjusted * (1 - adjusted) / effective_groups)


def _prefers_fine_tuned(session: Session, probe: FittedProbe, tuned: Outcome) -> bool:
    if probe.val_scores is None or tuned.validation is None:
        session.note("Keeping the probe.")
        return False
    metric = session.job.recipe.metric
    before = probe.val_scores[metric]
    after = tuned.validation[metric]
    num_images = len(np.load(session.folder / VAL_ROWS))
    is_better = after > _score_to_beat(session, probe.val_scores)
    if is_better:
        verdict = "Keeping the fine-tuned network."
    elif after > before:
        verdict = "That gain may be chance, so the probe is kept."
    else:
        verdict = "Keeping the probe."
    session.note(
        f"On {num_images:,} validation images, {metric} is {before:.2%} for the probe and "
        f"{after:.2%} after fine-tuning. {verdict}"
    )
    return is_better


def _write_probe(session: Session, probe: FittedProbe, outcome: Outcome) -> None:
    network = starting_network(session.folder, session.job, torch.device("cpu"))
    set_head(network, session.job.card.network, probe.head)
    with atomic_file(session.folder / HELD_OUT_FILE) as draft, draft.open("wb") as file:
        arrays = {name: tensor.numpy() for name, tensor in probe.held_out.items()}
        np.savez(file, **arrays)  # type: ignore[arg-type]
    write_outputs(session, network, outcome)
