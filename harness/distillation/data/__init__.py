"""Training images: discovery, class names and collation into batches."""
