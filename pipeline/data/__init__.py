"""Raw log -> hashed Parquet -> batches of arrays. No torch."""
