import re
import shlex

import pandas as pd

from tests.projects import ROOT, SAMPLE

# These fetch or install. .ci/run covers them.
SET_UP = ("git clone", "cd svmflow", "make", "source ", "pip ")


def test_readmes_commands_work_in_order(trained_project):
    project = trained_project
    project.run("python", "-m", "svmflow.cli.repository", "prepare")  # As `make` does.
    table = pd.read_csv(SAMPLE)[:300].rename(columns={"is_fit": "renewed"})
    table.to_excel(project / "members.xlsx", index=False)
    table[:10].drop(columns="renewed").to_csv(project / "applicants.csv", index=False)
    pd.read_csv(SAMPLE)[300:400].rename(columns={"is_fit": "renewed"}).to_csv(
        project / "last_month.csv", index=False
    )
    readme = (ROOT / "README.md").read_text()
    commands = [
        line
        for block in re.findall(r"```sh\n(.*?)```", readme, re.S)
        for line in block.splitlines()
    ]
    commands = [
        shlex.split(line, comments=True) for line in commands if not line.startswith(SET_UP)
    ]
    assert len(commands) >= 10

    for command in commands:
        project.run(*command)
    assert project.run("dvc", "queue", "status").stdout.count("Success") == 3
    assert len(pd.read_csv(project / "predictions.csv")) == 10
    for program in re.findall(r"```python\n(.*?)```", readme, re.S):
        project.run("python", "-c", program)


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page.name, link)
