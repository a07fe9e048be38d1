"""The dataset directory: schema, Parquet files, manifest, card and publishing."""
