"""The study's published files, its trial tables and the splits that are built from them."""
