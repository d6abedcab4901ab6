"""After any failure the error is clear, and the next run gives the same outputs."""

import shutil
import signal

import pytest

from tests.projects import SAMPLE, STAGES, get_stage_outputs

# A limit on file size simulates a full disk. With its signal restored, it kills in mid-write.
SIZE_LIMITED_STAGE = """
import resource, runpy, signal, sys
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
runpy.run_module("stages.{stage}", run_name="__main__")
"""


def test_every_stage_killed_in_mid_write(trained_project):
    expected = trained_project.read_outputs()
    for stage in reversed(list(STAGES)[1:]):
        for name in get_stage_outputs(stage):
            (trained_project / name).unlink()
        process = trained_project.run(
            "python", "-c", SIZE_LIMITED_STAGE.format(handler="SIG_DFL", stage=stage), check=False
        )
        assert process.returncode == -signal.SIGXFSZ
        assert not any((trained_project / name).exists() for name in get_stage_outputs(stage))
    for _ in range(2):  # Each run clears away the half-written file of the one before.
        killed = SIZE_LIMITED_STAGE.format(handler="SIG_DFL", stage="load")
        trained_project.run("python", "-c", killed, check=False)
        assert len(list(trained_project.directory.rglob(".table.npz*.partial"))) == 1
    shutil.rmtree(trained_project / ".dvc/cache")
    assert trained_project.run_repro() == set(STAGES) - {"versions"}
    assert trained_project.read_outputs() == expected
    assert trained_project.run("git", "status", "--porcelain").stdout == ""
    assert not list(trained_project.directory.rglob("*.partial"))


@pytest.mark.parametrize("stage", ["kernel", "export", "plot"])
def test_full_disk_leaves_the_old_output(trained_project, stage):
    expected = trained_project.read_outputs()
    message = trained_project.run_expecting_error(
        "python", "-c", SIZE_LIMITED_STAGE.format(handler="SIG_IGN", stage=stage)
    )
    assert any(f"error: cannot write {name}" in message for name in get_stage_outputs(stage))
    assert trained_project.read_outputs() == expected
    assert not list(trained_project.directory.rglob("*.partial"))


def test_every_output_damaged(trained_project):
    expected = trained_project.read_outputs()
    for name, content in expected.items():
        (trained_project / name).write_bytes(content[: len(content) // 2])
    assert "is damaged" in trained_project.run_expecting_error("python", "-m", "stages.solve")
    trained_project.run_repro()
    assert trained_project.read_outputs() == expected


@pytest.mark.parametrize(
    ("change", "content", "message"),
    [
        ({"data.path": "absent.csv"}, "", "absent.csv"),
        ({"data.path": "table.csv"}, "", "table.csv is empty"),
        ({"data.path": "table.csv"}, "a,is_fit\n1,1\n2,1\n", "at least two classes"),
        ({"data.target": "is_fat"}, "", 'nearest names on line 1 are "is_fit"'),
        ({"sigma": 0}, "", "sigma must be"),
    ],
)
def test_bad_input_stops_dvc_with_one_message(project, change, content, message):
    project.run("git", "init")
    (project / "table.csv").write_text(content)
    project.set(change)
    assert message in project.run_expecting_error("dvc", "repro")
    assert not (project / "data/interim").exists()
    assert (project / "data/raw" / SAMPLE.name).read_bytes() == SAMPLE.read_bytes()


def test_read_only_directory_is_named(trained_project):
    # Root may write anywhere, so it drops privileges after one run has imported all that is needed.
    program = """
import os, stages.export as stage
stage.main()
os.getuid() or os.seteuid(65534)
stage.run_main(stage.main)
"""
    expected = trained_project.read_outputs()
    trained_project.directory.chmod(0o755)
    (trained_project / "models").chmod(0o555)
    message = trained_project.run_expecting_error("python", "-c", program)
    (trained_project / "models").chmod(0o755)
    assert "cannot write models/model.npz: Permission denied" in message
    assert trained_project.read_outputs() == expected
