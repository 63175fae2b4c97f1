"""Builds a frozen, validated Config from the command line and the YAML layers."""
