"""The probe's job on a node. A small random network stands in for the pretrained backbone."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.model_zoo.images.packs import PROBE_ROW, ROW, find_copies
from pixkiln.model_zoo.model.engine import Engine
from pixkiln.model_zoo.model.objective import Objective
from pixkiln.model_zoo.model.weights import read_model
from pixkiln.model_zoo.probe import regression
from pixkiln.model_zoo.probe.features import Features
from pixkiln.model_zoo.probe.fitting import ProbeData, fit_probe
from pixkiln.model_zoo.probe.sampling import covering_sample
from pixkiln.model_zoo.probe.scenes import folds_by_scene
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.model_zoo.trainer import feature_extraction as features_module
from pixkiln.model_zoo.trainer import loop
from pixkiln.model_zoo.trainer import probe_job as job_module
from tests.support.constants import set_constants
from tests.support.jobs import (
    StopAfter,
    events_in,
    make_job,
    make_multi_label,
    result,
    train_in_process,
    train_ranks,
)

FINE_TUNING = {"head_only": False, "lr": 1e-4, "crop_area": 1.0}


def make_probe_job(folder, **changes):
    return make_job(folder, "probe", network="simple_cnn", **changes)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(features_module, "eval_batch_size", lambda *_: 16)


def stored_features(folder, values):
    features = Features(folder, np.zeros(len(values), bool), values.shape[1])
    features.new[:] = values
    return features


def clusters(images, classes, width=40, noise=1.0):
    rng = np.random.default_rng(0)
    labels = np.arange(images) % classes
    centres = rng.normal(size=(classes, width))
    return 5 + centres[labels] + noise * rng.normal(size=(images, width)), labels


def fit(folder, values, labels, folds, class_token_width=0, copies=(), **changes):
    rows = np.zeros(len(labels), PROBE_ROW)
    rows["fold"] = folds
    data = ProbeData(
        features=stored_features(folder, values),
        labels=torch.from_numpy(labels),
        rows=rows,
        num_train=len(labels),
        embedding_width=4,
        copies=copies,
        class_token_width=class_token_width,
    )
    recipe = replace(RECIPES["probe"], **changes)
    return fit_probe(data, Objective(int(labels.max()) + 1), recipe, lambda: None)


def predicted(probe, values):
    logits = torch.tensor(values).float() @ probe.head["weight"].T + probe.head["bias"]
    return logits.argmax(1).numpy()


def scene_folds(folder, values, labels):
    rows = np.zeros(len(labels), PROBE_ROW)
    rows["group"] = np.arange(len(labels))
    rows["fold"] = np.random.default_rng(0).permutation(len(labels)) % 5
    return rows["fold"], folds_by_scene(stored_features(folder, values), labels, rows, lambda: None)


@pytest.mark.parametrize(("scenes", "classes"), [(240, 40), (2400, 2)])
def test_shots_of_one_scene_share_a_fold_and_other_images_stay(tmp_path, scenes, classes):
    """A third of the scenes has three shots. Large classes are not compared pair by pair."""
    values, labels = clusters(scenes, classes, width=200, noise=2)
    repeated = scenes // 3
    shots = np.concatenate([np.arange(scenes), np.arange(repeated), np.arange(repeated)])
    noise = 0.05 * np.random.default_rng(1).normal(size=(len(shots), 200))
    before, after = scene_folds(tmp_path, values[shots] + noise, labels[shots])
    assert np.mean([len(set(after[shots == scene])) == 1 for scene in range(repeated)]) > 0.85
    assert (after == before)[repeated:scenes].all()


def test_a_class_that_is_one_scene_still_lies_in_several_folds(tmp_path):
    values, labels = clusters(400, 40, width=200)
    values[labels < 10] = values[labels[labels < 10]]
    _, folds = scene_folds(tmp_path, values, labels)
    assert all(len(set(folds[labels == label])) >= 2 for label in range(10))
    assert (np.bincount(folds[labels == 0]) == 5).any()


def test_cross_validation_does_not_flatter_on_repeated_shots(tmp_path):
    """The labels are random, so only a look at another shot of the scene could tell them."""
    job = make_probe_job(tmp_path, images=180, val=0)
    scenes = np.random.default_rng(0).integers(0, 250, (60, 16, 16, 3), np.uint8)
    (
        np.tile(scenes, (3, 1, 1, 1)) + np.arange(180, dtype=np.uint8)[:, None, None, None] // 60
    ).tofile(job / "pixels")
    rows = np.load(job / "probe.npy")
    rows["fold"] = (np.arange(180) + np.arange(180) // 60) % 5
    np.save(job / "probe.npy", rows)
    assert train_in_process(job)["validation"]["accuracy"] < 0.5


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_the_regression_finds_the_optimum_that_scikit_learn_finds(
    tmp_path, monkeypatch, fits_in_memory
):
    set_constants(monkeypatch, head_chunk_images=64)
    monkeypatch.setattr(regression, "MAX_RESIDENT_BYTES", 2**30 * fits_in_memory)
    values, labels = clusters(200, 4, noise=4)
    features = stored_features(tmp_path, values)
    fitter = regression.Regression(features, torch.from_numpy(labels), Objective(4), lambda: None)
    head = fitter.head(fitter.fit(fitter.zero_weights(1), torch.ones(200, 1), 0.04)[..., 0])

    stored = features.take(slice(None)).float()
    standardized = (stored - stored.mean(0)) / stored.std(0, correction=0) / 40**0.5
    inputs = np.column_stack([standardized, np.full(200, 0.3)])  # The bias is a constant feature.
    reference = LogisticRegression(C=25, fit_intercept=False, tol=1e-8).fit(inputs, labels)
    ours = (stored @ head.weight.T + head.bias).softmax(1)
    assert np.abs(ours.numpy() - reference.predict_proba(inputs)).max() < 0.01


def test_held_out_scores_do_not_flatter_a_head_that_has_memorized_noise(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(100, 500))
    labels = np.arange(100) % 2
    probe = fit(tmp_path, values, labels, np.arange(100) % 5)
    assert (predicted(probe, values) == labels).mean() > 0.95
    assert probe.scores["accuracy"] < 0.65


def test_the_class_token_gets_more_weight_only_where_that_helps(tmp_path):
    signal, labels = clusters(60, 3, width=8, noise=0.7)
    noise = np.random.default_rng(1).normal(size=(60, 400))
    folds = np.arange(60) % 5

    def accuracy(values, class_token_width):
        return fit(tmp_path, values, labels, folds, class_token_width).scores["accuracy"]

    in_class_token = np.hstack([signal, noise])
    assert accuracy(in_class_token, 8) > accuracy(in_class_token, 0) + 0.1
    elsewhere = np.hstack([noise[:, :8], clusters(60, 3, width=400, noise=6)[0]])
    assert accuracy(elsewhere, 8) == accuracy(elsewhere, 0)


def test_a_thousand_classes_of_two_images(tmp_path, monkeypatch):
    set_constants(monkeypatch, head_penalties=[0.0016])
    values, labels = clusters(2000, 1000, width=24, noise=0.1)
    folds = np.where(np.arange(2000) < 200, 0, -1)
    probe = fit(tmp_path, values, labels, folds)
    assert probe.held_out["logits"].shape == (200, 1000)
    assert probe.scores["accuracy"] > 0.9
    assert (predicted(probe, values) == labels).mean() > 0.99


def test_exact_copies_are_held_out_once(tmp_path):
    rows = np.zeros(60, ROW)
    rows["row"] = np.arange(60) % 20
    values, labels = (each[rows["row"]] for each in clusters(20, 2))
    probe = fit(tmp_path, values, labels, rows["row"] % 5, copies=find_copies(rows))
    assert probe.held_out["labels"].tolist() == labels[:20].tolist()


def test_the_start_of_the_sample_of_embeddings_has_all_of_a_rare_class():
    labels = np.repeat([0, 1, 2], [18_000, 2_000, 40])
    chosen = covering_sample(labels, 5000)
    assert len(set(chosen)) == 5000
    common, _, rare = np.bincount(labels[chosen[:1000]])
    assert rare == 40
    assert common > 600


def test_features_that_have_overflowed_get_a_remedy(tmp_path):
    values, labels = clusters(20, 2)
    values[3] = np.nan
    with pytest.raises(PixkilnError, match="Set precision to fp32"):
        fit(tmp_path, values, labels, np.arange(20) % 5)


def test_without_folds_a_head_is_fitted_and_nothing_is_scored(tmp_path):
    values, labels = clusters(6, 3)
    probe = fit(tmp_path, values, labels, -1)
    assert probe.scores is None
    assert len(probe.held_out["logits"]) == 0
    assert (predicted(probe, values) == labels).all()


def test_balance_raises_the_recall_of_a_rare_class(tmp_path):
    values, labels = clusters(400, 2, width=4, noise=2)
    is_kept = (labels == 0) | (np.arange(400) < 40)
    data = (values[is_kept], labels[is_kept], np.arange(is_kept.sum()) % 5)
    plain = fit(tmp_path, *data).scores
    balanced = fit(tmp_path, *data, balance=True).scores
    assert balanced["balanced_accuracy"] > plain["balanced_accuracy"] + 0.05


def test_the_stored_model_predicts_what_the_head_learned(tmp_path):
    outcome = train_in_process(make_probe_job(tmp_path))
    assert outcome["validation"]["accuracy"] > 0.9
    pixels = np.fromfile(tmp_path / "pixels", np.uint8).reshape(-1, 16, 16, 3)
    probabilities = Engine(tmp_path / "model").outputs(pixels)[0]
    assert (probabilities.argmax(1) == np.arange(120) % 3).all()
    held_out = np.load(tmp_path / "held_out.npz")
    assert (held_out["logits"].argmax(1) == held_out["labels"]).mean() == pytest.approx(
        outcome["validation"]["accuracy"]
    )


def test_cached_features_are_not_computed_again_and_give_the_same_model(tmp_path, small_batches):
    first = train_in_process(make_probe_job(tmp_path / "first"))
    second = make_probe_job(tmp_path / "second")
    rows = np.load(second / "probe.npy")
    rows["is_cached"][17:] = True
    np.save(second / "probe.npy", rows)
    np.save(second / "cached_features.npy", np.load(tmp_path / "first/new_features.npy")[17:])
    outcome = train_in_process(second)
    assert (first["steps"], outcome["steps"]) == (120, 17)
    assert outcome["weights_sha256"] == first["weights_sha256"]


@pytest.mark.parametrize(("checks", "images_done"), [(2, 48), (8, 120)])
def test_a_stopped_probe_resumes_on_another_node_from_its_checkpoint_alone(
    tmp_path, small_batches, checks, images_done
):
    whole = train_in_process(make_probe_job(tmp_path / "whole"))
    assert train_in_process(make_probe_job(tmp_path / "stopped"), StopAfter(checks)) is None
    other = make_probe_job(tmp_path / "other")
    shutil.copytree(tmp_path / "stopped/checkpoints", other / "checkpoints")
    resumed = train_in_process(other)
    assert resumed["resumed_from_step"] == images_done
    assert resumed["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.full
def test_two_ranks_share_the_features_and_then_fine_tune(tmp_path):
    sizes = {"images": 600, "size": 32}
    train_in_process(make_probe_job(tmp_path / "one", **sizes))
    train_ranks(make_probe_job(tmp_path / "two", **sizes, **FINE_TUNING, epochs=0.2), 2)
    one, two = (np.load(tmp_path / name / "new_features.npy") for name in ("one", "two"))
    assert np.abs(one).sum(1).all()
    assert np.allclose(one, two, atol=1e-3)
    assert result(tmp_path / "two")["steps"] == 624 + 5


def test_the_probe_is_kept_unless_fine_tuning_is_clearly_better(tmp_path, capfd):
    probe = train_in_process(make_probe_job(tmp_path / "probe"))
    both = train_in_process(make_probe_job(tmp_path / "both", **FINE_TUNING))
    assert both["steps"] == 120 + 8
    assert both["weights_sha256"] == probe["weights_sha256"]
    assert (tmp_path / "both/held_out.npz").exists()
    assert events_in(capfd.readouterr().out, "note")[-1]["message"].endswith("Keeping the probe.")


def test_the_probe_is_kept_when_fine_tuning_diverges(tmp_path, capfd):
    probe = train_in_process(make_probe_job(tmp_path / "probe"))
    both = train_in_process(make_probe_job(tmp_path / "both", **FINE_TUNING | {"lr": 1e30}))
    assert both["weights_sha256"] == probe["weights_sha256"]
    assert "Fine-tuning ended early. The loss is" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("limit", "steps", "verdict"),
    [(None, 120 + 8, "That gain may be chance"), (3600, 120, "too few mistakes")],
)
def test_one_more_right_image_is_no_gain(tmp_path, monkeypatch, capfd, limit, steps, verdict):
    def probe_with_one_mistake(*arguments):
        probe = fit_probe(*arguments)
        return replace(probe, val_scores={**probe.val_scores, "accuracy": 23 / 24})

    monkeypatch.setattr(job_module, "fit_probe", probe_with_one_mistake)
    monkeypatch.setattr(loop, "validate", lambda *_: {"accuracy": 1.0, "loss": 0.0})
    job = {"time_limit_seconds": limit}
    assert train_in_process(make_probe_job(tmp_path, job=job, **FINE_TUNING))["steps"] == steps
    assert verdict in events_in(capfd.readouterr().out, "note")[-1]["message"]
    assert (tmp_path / "held_out.npz").exists()


@pytest.mark.usefixtures("heartbeat_at_each_step")
def test_a_better_fine_tuned_network_is_kept_also_after_a_resume(tmp_path, monkeypatch):
    def weak_probe(*arguments):
        probe = fit_probe(*arguments)
        return replace(probe, val_scores={**probe.val_scores, "accuracy": 0.5})

    train_in_process(make_probe_job(tmp_path / "probe"))
    monkeypatch.setattr(job_module, "fit_probe", weak_probe)
    whole = train_in_process(make_probe_job(tmp_path / "whole", **FINE_TUNING))
    assert whole["kept_epoch"] > 0
    assert not (tmp_path / "whole/held_out.npz").exists()
    frozen, tuned = (read_model(tmp_path / name / "model")[1] for name in ("probe", "whole"))
    first_layer = next(iter(frozen))
    assert not frozen[first_layer].equal(tuned[first_layer])

    set_constants(monkeypatch, probe_heartbeat_seconds=3600)
    stopped = make_probe_job(tmp_path / "stopped", **FINE_TUNING)
    assert train_in_process(stopped, StopAfter(5)) is None
    monkeypatch.setattr(job_module, "fit_probe", None)
    resumed = train_in_process(stopped)
    assert resumed["resumed_from_step"] > 120
    assert resumed["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.parametrize("recipe", ["probe", "resnet"])
def test_multi_label_training_learns_sets_of_labels_and_the_empty_set(tmp_path, recipe):
    make_job(tmp_path, recipe, network="simple_cnn", epochs=8, lr=0.02)
    make_multi_label(tmp_path)
    scores = train_in_process(tmp_path)["validation"]
    assert scores["accuracy"] > 0.9
    assert scores["macro_f1"] > 0.9
