"""Ascend's tools, as people's recipes call them: atc and ais_bench."""
