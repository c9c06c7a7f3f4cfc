"""The files on disk, as docs/format.md specifies them. The aggregator imports only this part."""
