"""Devices, collectives, process state and array helpers."""
