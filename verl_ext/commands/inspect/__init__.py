"""``verl-ext inspect``: one page that shows what happened to each rollout."""
