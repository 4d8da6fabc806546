"""``verl-ext prepare``: datasets as they are published or saved, into verl's parquet."""
