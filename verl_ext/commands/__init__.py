"""The subcommands of ``verl-ext``. A training job imports nothing from here."""
