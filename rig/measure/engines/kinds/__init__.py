"""One engine a file. The file's name is `engine.kind`, and its `ENGINE` is the class."""
