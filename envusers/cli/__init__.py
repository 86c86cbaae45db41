"""One short module for each command. They only parse arguments and print."""
