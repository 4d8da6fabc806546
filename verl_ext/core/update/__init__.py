"""Which rows an update trains on, and where each goes: selection, thinning and layout."""
