"""`models.toml`: each model's parameters and schedules. Reading it calls no server.

Every mistake is reported at once, with its line.
"""

import logging
import tomllib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError
from pydantic_core import to_jsonable_python

from pixkiln.deployments.register import read_specs
from pixkiln.deployments.schedules import check_cron, check_timezone
from pixkiln.model_zoo.card import check_version
from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.tasks.config.command_line import LR_SCHEDULE_KEY
from pixkiln.tasks.config.documents import Location, describe_error, read_document
from pixkiln.tasks.config.parameters import PredictParameters, TrainParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.config.targets.base import SettingsTable
from pixkiln.tasks.config.targets.clore import RUN_KEYS
from pixkiln.tasks.data.formats.fetch import check_dataset
from pixkiln.tasks.orchestration.name_prefix import prefixed
from pixkiln.tasks.planning.paths import with_absolute_paths
from pixkiln.tasks.planning.plan import network_name
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.runtime.failures import mask_passwords
from pixkiln.tasks.runtime.text import read_text

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PROJECT_PREFIX = "project "
_MAX_MISTAKES_SHOWN = 20
_FOR_ONE_RUN = {"job_id", "shard"}

Key = tuple[str, ...]
"""The place of a value or a table, such as ("models", "tiles", "dataset")."""
Table = TypeVar("Table", bound=BaseModel)


class FileKeys(SettingsTable):
    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION
    project: Annotated[str, Field(pattern=r"^\w[\w.+-]{0,99}$")] | None = None
    models: dict[str, Any] | None = None


class ScheduleKeys(SettingsTable):
    """The keys that are no parameters of a flow."""

    schedule: Annotated[str, AfterValidator(check_cron)] | None = None
    timezone: Annotated[str, AfterValidator(check_timezone)] = "UTC"


class TrainKeys(ScheduleKeys):
    """A field that is added here is stored as the label pixkiln.FIELD of train/NAME."""

    retrain_after_labels: Annotated[int, Field(ge=1)] | None = None


@dataclass(frozen=True, kw_only=True)
class ModelDeployment:
    """A deployment as the file describes it."""

    model: str
    flow: Literal["train", "predict"]
    parameters: dict[str, Any]
    keys: ScheduleKeys

    @property
    def name(self) -> str:
        return f"{self.flow}/{prefixed(self.model)}"

    @property
    def key(self) -> Key:
        return ("models", self.model, *(["predict"] if self.flow == "predict" else []))


class ModelsFile:
    """Raises `InputError` unless the whole file is valid. Relative paths start at its folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = path.absolute().parent
        self.deployments: list[ModelDeployment] = []
        self._mistakes: list[tuple[Key, str]] = []
        self._warnings: list[tuple[Key, str]] = []
        self._settings = load_settings()
        self._built_in = read_specs()
        document = read_document(path, ".toml")
        self._lines = read_text(path).split("\n")

        if isinstance(document.get("format_version"), int):
            check_version(path.name, document["format_version"], FORMAT_VERSION)
        if not document:
            raise InputError(
                f"{path} is empty. Add a table [models.NAME] for each model. To remove all of its "
                "models, leave only the line [models]."
            )
        top = self._validate(FileKeys, document, (), list(FileKeys.model_fields))
        if top and top.models is None:
            self.add_mistake((), "There is no table [models.NAME].")
        self.source = PROJECT_PREFIX + top.project if top and top.project else str(path.resolve())
        """Tells this file's deployments from those of other files."""

        models = document.get("models")
        for name, table in models.items() if isinstance(models, dict) else ():
            self._read_model(name, table)
        for position, deployment in enumerate(self.deployments):
            earlier = self.deployments[:position]
            self.check_output(deployment, {each.name: each.parameters for each in earlier})
        self.raise_mistakes()
        for warning in self._with_lines(self._warnings):
            log.warning(warning)

    def add_mistake(self, key: Key, sentence: str) -> None:
        self._mistakes.append((key, sentence))

    def raise_mistakes(self) -> None:
        if self._mistakes:
            raise InputError("\n".join(self._with_lines(self._mistakes)))

    def check_output(
        self, deployment: ModelDeployment, others: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """`others` has the parameters of other deployments, by their names."""
        output = deployment.parameters.get("output")
        for name, parameters in others.items():
            other = parameters.get("output")
            if output and other and _overlap(output, other):
                self.add_mistake(
                    (*deployment.key, "output"),
                    f"{name} already writes to {other}. Give {deployment.name} an output of its "
                    "own, neither inside nor around that one.",
                )
                return

    def _read_model(self, name: str, table: object) -> None:
        key: Key = ("models", name)
        if not isinstance(table, dict):
            self.add_mistake(key, f'"{name}" must be a table. Put it under a line [models.NAME].')
            return
        if {f"{flow}/{prefixed(name)}" for flow in ("train", "predict")} & self._built_in.keys():
            self.add_mistake(key, f'"{name}" is the name of a built-in deployment. Use another.')
        if table.get("name", name) != name:
            self.add_mistake((*key, "name"), f'The table names this model "{name}". Remove name.')
        if "dataset" not in table:  # Its default, CIFAR-10, would be a surprise here.
            self.add_mistake(key, f"The model {name} needs a dataset.")

        values = {"skip_unchanged": True} | table | {"name": name}
        predict = values.pop("predict", None)
        keys, train = self._read_table(key, values, TrainKeys, TrainParameters)
        if keys and train:
            self._check_training(key, train)
            self._add(name, "train", keys, train)

        key = (*key, "predict")
        if isinstance(predict, dict):
            defaults = {} if "weights" in predict else {"model": name}
            defaults |= {"timezone": keys.timezone} if keys else {}
            keys, params = self._read_table(
                key, defaults | predict, ScheduleKeys, PredictParameters
            )
            if keys and params:
                with self._checking((*key, "output")), chdir(self._folder):
                    Output(params.output or "/")
                with self._checking((*key, "target")):
                    self._settings.prediction_target(params.target, params.shards)
                self._add(name, "predict", keys, params)
        elif predict is not None:
            self.add_mistake(key, f"predict must be one table: [models.{name}.predict].")

    def _read_table(
        self, key: Key, values: dict[str, Any], keys: type[ScheduleKeys], parameters: type[Table]
    ) -> tuple[ScheduleKeys | None, Table | None]:
        """The table's own keys, and the flow's parameters. Either is None if it has a mistake."""
        valid = [*keys.model_fields, *(parameters.model_fields.keys() - _FOR_ONE_RUN)]
        own = {name: values.pop(name) for name in keys.model_fields if name in values}
        for name in sorted(_FOR_ONE_RUN & values.keys()):
            self.add_mistake((*key, name), f"{name} is for a single run. Remove it.")
        for name, value in values.items():
            texts = value if isinstance(value, list) else [value]
            if any(isinstance(text, str) and mask_passwords(text) != text for text in texts):
                self.add_mistake(
                    (*key, name),
                    f"{name} holds a password or a token, which Prefect would show to everyone. "
                    "Use an s3:// address, with credentials in the worker's environment.",
                )
        renamed = {}
        if parameters is TrainParameters:
            valid += [LR_SCHEDULE_KEY, "predict"]
            renamed = {"schedule": LR_SCHEDULE_KEY}
            if LR_SCHEDULE_KEY in values:
                values["schedule"] = values.pop(LR_SCHEDULE_KEY)
        return (
            self._validate(keys, own, key, valid),
            self._validate(parameters, values, key, valid, renamed),
        )

    def _validate(
        self,
        model: type[Table],
        values: dict[str, Any],
        key: Key,
        valid: list[str],
        renamed: Mapping[str, str] | None = None,
    ) -> Table | None:
        """`renamed` has the file's key for each field whose name is taken."""
        try:
            checked = model.model_validate(values)
        except ValidationError as error:
            # A value that fits no member of a union has an error for each of them.
            first_errors = {detail["loc"][:1]: detail for detail in reversed(error.errors())}
            for field, detail in first_errors.items():
                place = tuple((renamed or {}).get(str(name), str(name)) for name in field)
                detail["loc"] = place
                self.add_mistake((*key, *place), describe_error(detail, _hint_for(valid)))
            return None
        for name, value in values.items():
            if isinstance(value, bool) and not isinstance(getattr(checked, name), bool):
                self.add_mistake((*key, name), f"{name} takes a number, and not true or false.")
        return checked

    def _check_training(self, key: Key, params: TrainParameters) -> None:
        settings = self._settings
        if params.recipe != "auto":
            with self._checking((*key, "recipe")):
                settings.recipe(params.recipe)
        if params.model:
            with self._checking((*key, "model")):
                network_name(params.model, settings)
        if params.target not in settings.clusters:  # A cluster may be down until the first run.
            with self._checking((*key, "target")):
                target = settings.target(params.target)
                for name, value in params.model_dump(include=RUN_KEYS, exclude_none=True).items():
                    with self._checking((*key, name)):
                        target.for_run(params.target, {name: value})
        try:
            with chdir(self._folder):
                check_dataset(params.dataset)
        except InputError as error:
            if params.dataset.strip() and "://" not in params.dataset:
                self._warnings.append(((*key, "dataset"), f"{error} The worker must have it."))
            else:
                self.add_mistake((*key, "dataset"), str(error))

    def _add(
        self, model: str, flow: Literal["train", "predict"], keys: ScheduleKeys, params: BaseModel
    ) -> None:
        with self._checking(("models", model, flow)), chdir(self._folder):
            values = to_jsonable_python(with_absolute_paths(params))
            deployment = ModelDeployment(model=model, flow=flow, parameters=values, keys=keys)
            self.deployments.append(deployment)

    @contextmanager
    def _checking(self, key: Key) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add_mistake(key, str(error))

    def _with_lines(self, findings: list[tuple[Key, str]]) -> list[str]:
        shown = findings[:_MAX_MISTAKES_SHOWN]
        numbered = sorted((_line_of(key, self._lines), sentence) for key, sentence in shown)
        lines = [f"{self.path}, line {number}: {sentence}" for number, sentence in numbered]
        left_out = len(findings) - len(shown)
        return [*lines, f"There are {left_out} more."] if left_out else lines


def _hint_for(valid: list[str]) -> Callable[[Location], str]:
    def hint(location: Location) -> str:
        unknown = str(location[-1])
        if "predict" in valid and unknown in PredictParameters.model_fields:
            return " It belongs under [models.NAME.predict]."
        if unknown in TrainParameters.model_fields.keys() | TrainKeys.model_fields.keys():
            return " It belongs under [models.NAME]." + suggest(unknown, valid)
        return suggest(unknown, valid)

    return hint


def _overlap(first: str, second: str) -> bool:
    """Whether two outputs are the same, or one is inside the other."""
    shorter, longer = sorted((f"{output.rstrip('/')}/" for output in (first, second)), key=len)
    return longer.startswith(shorter)


def _line_of(key: Key, lines: list[str]) -> int:
    """The line on which a key is set, or else that of the nearest table around it.

    tomllib gives no positions, so this finds the shortest start of the file that has the key.
    """

    def depth(count: int) -> int:
        """How much of the key the first lines have, with the rest of a value that they cut."""
        table: Any = {}
        for end in range(count, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                table = tomllib.loads("\n".join(lines[:end]))
                break
        for found, name in enumerate(key):
            if not isinstance(table, dict) or name not in table:
                return found
            table = table[name]
        return len(key)

    return bisect_left(range(len(lines) + 1), depth(len(lines)), lo=1, key=depth)
