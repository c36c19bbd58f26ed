"""Readers that turn other libraries' models into the fields of `Constraints`."""
