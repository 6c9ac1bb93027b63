"""The `twin` command line, which parses arguments, calls the library and prints results."""
