"""Types and functions shared by two or more packages. Nothing here does I/O."""
