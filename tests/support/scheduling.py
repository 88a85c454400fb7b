"""Which tests are `full`, and in what order `make test-all` hands the tests to its workers."""

import pytest


def uses_stack(item):
    return "stack" in item.fixturenames


def is_full(item):
    return item.get_closest_marker("full") is not None


def mark_stack_tests_as_full(items):
    """`make test` must not wait for the shared servers to start."""
    for item in items:
        if uses_stack(item):
            item.add_marker(pytest.mark.full)


def group_and_sort(items, workers):
    """Prepare for `--dist loadgroup`, which gives each group to one worker, in order.

    The tests that use the shared stack come first, in one group for each worker but the last. So
    few stacks start, and none idles. Every other file is a group of its own, so that its shared
    fixtures are made once. Files of quick tests come last, so that the workers finish together.
    """
    stack_files = sorted({item.path for item in items if uses_stack(item)})
    slow_files = {item.path for item in items if is_full(item) and not uses_stack(item)}
    stack_groups = max(1, workers - 1)
    positions = {}
    for item in items:
        if uses_stack(item):
            number = stack_files.index(item.path) % stack_groups
            group = f"stack-{number}"
            positions[item] = number
        else:
            group = f"{item.path.parent.name}/{item.path.stem}"
            positions[item] = stack_groups if item.path in slow_files else stack_groups + 1
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=positions.get)
