"""Runs a recorded call again."""
