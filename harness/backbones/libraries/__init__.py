"""One `LibraryAdapter` each for timm, transformers and plain torch modules."""
