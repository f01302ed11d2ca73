"""Reads the model, the tokenizer and the data that a job names."""
