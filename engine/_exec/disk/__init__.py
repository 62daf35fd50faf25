"""State that has outgrown memory. docs/design.md says how it works, and why it is no key-value store."""
