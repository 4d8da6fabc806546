"""Lets stock verl run on a machine without a GPU. A cluster job imports nothing from here."""
