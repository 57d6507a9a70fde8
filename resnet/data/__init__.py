"""Image data: a reader per file format, preprocessing, and the streams of micro-batches that feed a pipeline."""
