"""Selection of the feature tensor: forward-pass tracing, blocks, and query, key and value taps."""
