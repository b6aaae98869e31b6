"""The subcommands. Each module has a `main(argv)`, and imports slow modules lazily."""
