"""From files to pixels: finding, downloading, decoding and caching."""
