"""A search's space, study, pruning and limits, without training anything."""

import json
import math
import time
from dataclasses import replace

import pytest

from pixkiln.model_zoo.card import ModelCard, Preprocessing
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.job import TrainingPlan
from pixkiln.model_zoo.recipes import RECIPES
from pixkiln.tasks.config.deepspeed import read_deepspeed_config
from pixkiln.tasks.config.parameters import TrainParameters
from pixkiln.tasks.config.recipes import Range
from pixkiln.tasks.config.settings import Settings
from pixkiln.tasks.config.targets.clore import CloreTarget
from pixkiln.tasks.data.prepared import build_dataset
from pixkiln.tasks.jobs.jobs import Job, JobRecord
from pixkiln.tasks.jobs.usage import Usage
from pixkiln.tasks.planning.choice import RecipeChooser
from pixkiln.tasks.planning.plan import make_plan
from pixkiln.tasks.planning.request import Request
from pixkiln.tasks.tuning import search as search_module
from pixkiln.tasks.tuning.search import Search, Training, locked_study_file
from pixkiln.tasks.tuning.space import default_values, search_space
from pixkiln.tasks.tuning.study import Study
from pixkiln.tasks.tuning.trials import TrialResult, TrialWatcher, best_of
from tests.support.data import look
from tests.support.images import colours, write

pytestmark = pytest.mark.usefixtures("home")
SPACE = {"lr": Range(low=0.01, high=1, log=True), "augment": ["standard", "strong"]}
DEFAULTS = {"lr": 0.1, "augment": "standard"}


def plan_of(recipe):
    recipe = RECIPES[recipe]
    card = ModelCard(network=recipe.network, classes=(), preprocessing=Preprocessing(size=224))
    return TrainingPlan(recipe=recipe, card=card, start=None, gpu=False)


def space_of(recipe, table=None, **parameters):
    settings = Settings(tune={recipe: table or {}})
    return search_space(TrainParameters(**parameters), plan_of(recipe), settings)


def finish(study, trial, score=0.5, state="complete", seconds=1, cost_usd=None):
    outcome = {"state": state, "score": score, "seconds": seconds, "cost_usd": cost_usd}
    study.finish(TrialResult(**vars(trial), **outcome, job_id=""))


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipes_space_holds_its_default_and_only_valid_values(recipe):
    space = space_of(recipe)
    for key, default in default_values(TrainParameters(), plan_of(recipe), space).items():
        dimension = space[key]
        values = [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
        assert default in values or values[0] < default < values[1]
        assert all(TrainParameters(**{key: value}) for value in values)


def test_the_site_changes_the_space_and_a_parameter_that_is_set_leaves_it():
    table = {"epochs": {"low": 2, "high": 5}, "optimizer": ["sgd", "adamw"], "weight_decay": []}
    space = space_of("finetune", table, lr=0.1)
    assert space.keys() == {"batch_size", "augment", "epochs", "optimizer"}
    with pytest.raises(InputError, match="Nothing is left to tune"):
        space_of("probe", image_size=224, balance=False)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"finetun": {}}, 'no recipe "finetun".*finetune'),
        ({"sprint": {"learning_rate": [1]}}, "cannot be tuned"),
        ({"sprint": {"lr": 0.1}}, "must be a list of values, or a table"),
        ({"sprint": {"lr": [0.1, -1]}}, "lr is -1"),
        ({"sprint": {"lr": {"low": 2, "high": 1}}}, "less than high"),
        ({"sprint": {"lr": {"min": 1, "high": 2}}}, "low is required"),
        ({"sprint": {"weight_decay": {"low": 0, "high": 0.1, "log": True}}}, "above 0"),
        ({"sprint": {"batch_size": {"low": 2.5, "high": 9}}}, "batch_size is 2.5"),
        ({"sprint": {"augment": {"low": 1, "high": 2}}}, r"must be a list of values\."),
    ],
)
def test_a_mistake_in_any_table_of_the_settings_is_named(tables, message):
    with pytest.raises(InputError, match=f"in tune.*{message}"):
        Settings(tune=tables).search_space("probe")


@pytest.mark.parametrize("defaults", [DEFAULTS, {"lr": 5.0, "augment": "none"}])
def test_the_default_comes_first_and_wins_a_tie(tmp_path, defaults):
    study = Study(tmp_path / "100% ?#" / "study.db", SPACE, defaults, 3)
    while study.has_next():
        finish(study, study.start_next(None))
    default, *others = study.results()
    assert default.values == {}
    assert [result.values.keys() for result in others] == [SPACE.keys()] * 2
    assert best_of(study.results()) == default
    assert (tmp_path / "100% ?#" / "study.db").exists()


def test_a_killed_search_resumes_its_open_trial_and_repeats_no_other(tmp_path):
    def reopen(trials=4):
        return Study(tmp_path / "study.db", SPACE, DEFAULTS, trials)

    for number in range(1, 5):
        interrupted = reopen().start_next(time_limit_minutes=5)
        study = reopen()
        assert study.start_next(time_limit_minutes=9) == interrupted
        assert interrupted.number == number
        finish(study, interrupted)
    assert len({result.values.get("lr") for result in reopen().results()}) == 4
    assert not reopen().has_next()
    assert reopen(trials=5).start_next(None).number == 5


def test_a_small_space_of_lists_is_tried_once_and_equal_sizes_follow_each_other(tmp_path):
    space = {"image_size": [224, 280], "balance": [False, True]}
    study = Study(tmp_path / "study.db", space, {"image_size": 224, "balance": False}, 10)
    while study.has_next():
        finish(study, study.start_next(None))
    tried = [tuple(result.values.values()) for result in study.results()]
    assert tried == [(), (224, True), (280, False), (280, True)]


def test_a_trial_under_the_median_is_stopped_after_its_warm_up(tmp_path):
    study = Study(tmp_path / "study.db", SPACE, DEFAULTS, 9)

    def epochs_run(score):
        trial = study.start_next(None)
        watcher = TrialWatcher("accuracy", study.is_unpromising)
        watcher.on_event({"kind": "start", "steps": 90, "steps_per_epoch": 10})
        for epoch in range(1, 10):
            values = {"val_accuracy": score * epoch / 9}
            watcher.on_event({"kind": "metrics", "step": 10 * epoch, "values": values})
            if watcher.should_stop():
                break
        finish(study, trial, watcher.best_score, "pruned" if watcher.stop_reason else "complete")
        return epoch

    assert [epochs_run(score) for score in (0.8, 0.6, 0.5, 0.75)] == [9, 9, 3, 9]
    assert TrialWatcher("accuracy", study.is_unpromising, time.monotonic() - 1).should_stop()


@pytest.fixture
def make_search(tmp_path):
    data = build_dataset(look(write(tmp_path / "data", colours())))

    def make(recipe="sprint", minutes=None, budget=None, **parameters):
        params = TrainParameters(recipe=recipe, image_size=16, **parameters)
        recipes = RecipeChooser(read_deepspeed_config(params).params.model_spec(), Settings())
        request = Request(
            params=params,
            name="tiles",
            dataset="",
            settings=Settings(),
            target=CloreTarget(budget=budget),
            launcher=None,
            recipes=recipes,
            start=None,
            settings_digest="",
            start_time=time.monotonic(),
        )
        return Search(
            search_id="s",
            study=Study(tmp_path / "study.db", SPACE, DEFAULTS, 9),
            space=SPACE,
            default=Training(request, make_plan(recipes, data, None, gpu=False), data),
            prepare=None,
            time_limit_minutes=minutes,
            closing_seconds=30,
            mlflow_run_id="parent",
        )

    return make


def test_no_trial_starts_that_would_outlast_the_time_limit(make_search):
    search = make_search(minutes=0.01)
    assert search.has_next_trial()
    finish(search.study, search.study.start_next(None), seconds=100)
    assert not make_search(minutes=2).has_next_trial()
    assert make_search(minutes=3).has_next_trial()
    # This recipe's winner trains once more, which needs time too.
    assert not make_search("tutorial", minutes=3).has_next_trial()


def test_one_budget_pays_for_all_trials_even_in_a_later_run(make_search, monkeypatch):
    costs = {"s-trial-1": 2.0, "s-trial-2": 0.5, "another-job": 9.0}
    for job_id in costs:
        Job(job_id, JobRecord(settings={})).save()
    usage = Usage(node_hours=0, gpu_hours=0, gpu_utilisation=0, data_wait_share=0, cost_usd=0)
    monkeypatch.setattr(
        search_module, "job_usage", lambda job: replace(usage, cost_usd=costs[job.id])
    )
    search = make_search(budget=5)
    finish(search.study, search.study.start_next(None), cost_usd=2.0)

    assert search.has_next_trial()
    assert search.training(search.study.start_next(None)).request.target.budget == 3
    poorer = make_search(budget=4)
    assert not poorer.has_next_trial()
    assert "budget" in poorer.end_reason
    assert poorer.cost_usd() == 2.5


def test_three_failures_in_a_row_end_this_run_but_not_the_search(make_search):
    search = make_search()
    for state in ("complete", "failed", "failed", "failed"):
        assert search.has_next_trial()
        finish(search.study, search.study.start_next(None), state=state)
    assert not search.has_next_trial()
    assert make_search().has_next_trial()


def test_a_trial_holds_validation_images_out_as_its_own_parameters_would(make_search):
    search = make_search("tutorial")
    finish(search.study, search.study.start_next(None))
    trial = search.study.start_next(None)
    request, plan, data = search.training(trial)
    assert (plan.recipe.keep, plan.recipe.lr) == ("best", trial.values["lr"])
    assert plan.recipe.patience > math.ceil(plan.recipe.epochs)
    assert plan == make_plan(
        RecipeChooser(request.params.model_spec(), Settings()), data, None, gpu=False
    )
    assert search.training_on_all_images(trial).plan.recipe.keep == "last"


def test_every_trial_keeps_the_values_of_a_deepspeed_file(make_search, tmp_path):
    config = {"train_batch_size": 6, "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}
    (tmp_path / "deepspeed.json").write_text(json.dumps(config))
    search = make_search("resnet", deepspeed_config=str(tmp_path / "deepspeed.json"))
    finish(search.study, search.study.start_next(None))
    trial = search.study.start_next(None)
    recipe = search.training(trial).plan.recipe
    assert (recipe.optimizer, recipe.batch_size, recipe.lr) == ("adamw", 6, trial.values["lr"])


def test_fresh_starts_over_but_its_retry_does_not(make_search):
    default = make_search().default

    def has_study(space=SPACE, fresh_run=None):
        with locked_study_file(default, space, None, fresh_run) as path:
            existed = path.exists()
            write(path.parent, {path.name: b""})
        return existed

    assert [has_study(), has_study(), has_study({"lr": [0.1]})] == [False, True, False]
    assert [has_study(fresh_run=run) for run in ("a", "a", None, "b")] == [False, True, True, False]
