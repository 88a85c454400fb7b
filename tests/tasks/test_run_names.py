import random

import pytest
from prefect.utilities.names import generate_slug

from pixkiln.tasks.orchestration.runs import is_generated_name


def test_prefects_own_names_are_recognised():
    random.seed(0)
    names = [generate_slug(2) for _ in range(200)]
    assert [name for name in names if not is_generated_name(name)] == []


@pytest.mark.parametrize("name", ["nightly-check", "Brave-Otter", "train-tiles-20260105-030000"])
def test_a_users_name_is_not_and_the_global_generator_is_left_as_it_was(name):
    before = random.getstate()
    assert not is_generated_name(name)
    assert random.getstate() == before
