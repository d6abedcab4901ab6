# Reports how a pull request changes the model. For a table of your own, add a DVC remote, and save
# its credentials (the text of .dvc/config.local) as the repository secret DVC_CONFIG_LOCAL.
name: check

on: pull_request

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - run: make .venv/ready  # Also installs DVC's plugin for the remote.
      - run: printf '%s\n' "$DVC_CONFIG_LOCAL" > .dvc/config.local
        env:
          DVC_CONFIG_LOCAL: ${{ secrets.DVC_CONFIG_LOCAL }}
      - run: .venv/bin/python -m svmflow check "origin/$GITHUB_BASE_REF" >> "$GITHUB_STEP_SUMMARY"
