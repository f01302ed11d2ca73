"""The data of a model with a pooled head: whole texts with a class or a number, or texts that go together."""
