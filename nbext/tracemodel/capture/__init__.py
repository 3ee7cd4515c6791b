"""Fills a log while the user's code runs. Private."""
