"""The records of all that distgp saves, and the migrations that open the files of earlier releases."""
