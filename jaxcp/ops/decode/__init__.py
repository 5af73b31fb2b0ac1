"""Attention of a few new queries over one device's part of a cache. `contract` says what every kernel does.

Decoding is bound by memory. So all queries that read a KV head, from its whole GQA group and from all samples of a
prompt, are the rows of one product, and each key is read once.
"""
