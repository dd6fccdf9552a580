"""Every private torch API that Inspector uses is in this package.

Tested on torch 2.11, 2.13 and 2.14.
"""
