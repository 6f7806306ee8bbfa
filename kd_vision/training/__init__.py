"""The trainer: distills a student from teachers, compresses it and exports it."""
