"""Study tables and COCO -> trials -> a Parquet dataset directory. Start at `dataset_builder.build.build`."""
