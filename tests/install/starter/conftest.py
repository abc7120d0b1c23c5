"""Skip the tests marked `@pytest.mark.slow`, unless they are run with `./run.sh --test --all`."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow: add --all to run it")
