import shutil
import signal

import pytest
from hypothesis import settings

from tests.projects import Project, isolate_environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Prefixes of test ids. These run the whole pipeline, or start DVC, pip, Dask or a browser.
SLOW_SUITES = (
    "tests/pipeline/",
    *(f"tests/cli/test_{name}.py" for name in ("branches", "new", "repository", "upgrade")),
    "tests/parallel/test_cluster.py",
    "tests/report/test_page.py",
)


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW_SUITES) or "_trained_project" in item.fixturenames:
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate_environment(patch, tmp_path_factory.mktemp("settings"))
        yield


@pytest.fixture(scope="session")
def _trained_project(_environment, tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("origin"))
    project.set({"tune.max_rows": 200})
    project.run("git", "init")
    project.commit()
    project.run("dvc", "repro")
    project.commit()
    return project


@pytest.fixture
def trained_project(_trained_project, tmp_path):
    """A project after `dvc repro` and a commit. Its search is a small one."""
    return Project(shutil.copytree(_trained_project.directory, tmp_path / "my projéct"))


@pytest.fixture
def clone(_trained_project, tmp_path):
    """A fresh clone of it, with no DVC cache and no remote."""
    _trained_project.run("git", "clone", "--config", "core.autocrlf=true", ".", tmp_path / "clone")
    return Project(tmp_path / "clone")


@pytest.fixture
def project(tmp_path):
    """A project in which nothing has run."""
    return Project.create(tmp_path / "project")
