# The hooks use the ruff that requirements-dev.txt pins, so they agree with `make test`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: python -m ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: python -m ruff format --force-exclude
        language: system
        types: [python]
