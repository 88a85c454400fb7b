"""Labelled images to a registered, regularly retrained classifier."""
