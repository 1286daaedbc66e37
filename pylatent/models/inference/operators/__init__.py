"""The native operators that replace the layers of a large network. docs/operators.md says how."""
