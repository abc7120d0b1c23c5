"""The `procgen-kit` command: one thin module for each subcommand."""
