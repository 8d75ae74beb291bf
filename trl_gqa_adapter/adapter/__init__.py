"""The adaption prompt. This file stays empty, so that `families` can be read without importing torch."""
