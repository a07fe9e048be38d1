"""The HTML report: the page, its rankings and its trial browser."""
