"""The `materialize` command. docs/cli.md is its manual."""
