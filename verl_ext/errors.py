"""Errors that a user can act on."""


class ExtError(Exception):
    """A problem with the user's settings or files. The message names the cause and the remedy."""
