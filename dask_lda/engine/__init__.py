"""Run reductions, lazy rules and writes over the blocks of a source, on the current scheduler."""
