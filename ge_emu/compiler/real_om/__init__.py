"""Rebuilds the graph in an .om of Huawei's atc, kernel by kernel, so that it can run here."""
