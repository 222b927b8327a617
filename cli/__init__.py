"""Arguments in, tables and JSON out. Heavy modules are imported inside the commands that need them."""
