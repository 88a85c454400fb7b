"""Turning results into Markdown, HTML, figures and log lines. Nothing here imports Prefect.

A page, or a section of one, is a list of Markdown blocks.
"""
