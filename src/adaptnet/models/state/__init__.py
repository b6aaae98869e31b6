"""The Python state of custom code: what training can change besides parameters and buffers."""
