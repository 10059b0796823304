"""The reference implementation: it defines every op, and is a back end itself."""
