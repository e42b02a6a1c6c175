"""What the plugin writes to SGLang's log."""

import logging

logger = logging.getLogger("sglang.plugins.dsa")


def keep_reports_out_of_the_log() -> None:
    """SGLang sets the level of all loggers to INFO, at which the compiler prints a whole report for each graph."""
    compiler = logging.getLogger("dsa_compile")
    if compiler.level == logging.NOTSET:
        compiler.setLevel(logging.WARNING)
