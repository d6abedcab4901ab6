"""`python -m svmflow`, which runs a project's own copy of the library."""

from svmflow.cli.main import main

main()
