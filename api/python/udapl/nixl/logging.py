"""The logger `nixl`. As in NIXL, it prints from INFO up unless NIXL_LOG_LEVEL or the program says otherwise."""

import functools
import logging
import os

_LEVELS = {"TRACE": "DEBUG", "DEBUG": "DEBUG", "INFO": "INFO", "WARN": "WARNING", "ERROR": "ERROR", "FATAL": "CRITICAL"}


@functools.cache
def setup_logging() -> None:
    logger = logging.getLogger("nixl")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s udapl-nixl %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False
    logger.setLevel(_LEVELS.get(os.environ.get("NIXL_LOG_LEVEL", "").upper(), logger.level or "INFO"))


def get_logger(name: str) -> logging.Logger:
    setup_logging()
    return logging.getLogger(f"nixl.{name.lstrip('_')}")
