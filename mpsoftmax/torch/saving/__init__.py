"""State dicts, optimizer states, and the files of earlier releases."""
