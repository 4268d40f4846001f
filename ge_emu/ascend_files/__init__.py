"""Huawei's files as plain records: configurations and op headers."""
