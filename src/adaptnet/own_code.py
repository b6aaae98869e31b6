"""Stored configs name `adaptnet.own_code.locate`, so that path must keep resolving."""

from adaptnet.custom_code import locate

__all__ = ["locate"]
