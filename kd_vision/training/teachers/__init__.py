"""Adapters that give large detectors one interface."""
