"""The command line. Each command is a function, and `app` lists them."""
