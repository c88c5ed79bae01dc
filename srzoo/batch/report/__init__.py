"""The quality-control report of `srzoo upscale --report`: a page and a table."""
