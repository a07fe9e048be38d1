class DatasetError(Exception):
    """A dataset cannot be built, opened or published. The message names the cause."""
