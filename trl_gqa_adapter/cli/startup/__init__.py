"""`run` puts this folder on PYTHONPATH, so it must hold nothing else that could be imported by a bare name."""
