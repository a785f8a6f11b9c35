"""Reading a model's files, from a folder or the Hub."""
