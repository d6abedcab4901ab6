"""The `svmflow` command, with a module for each subcommand."""
