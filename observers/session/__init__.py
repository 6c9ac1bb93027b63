"""One visit's input: discover its files, load them and validate them."""
