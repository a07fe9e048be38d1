"""COCO-format annotations and masks, and trials generated from them by dot placement."""
