"""What loopgroup uses of other projects' private names, in one file for each project.

Any release may change them. So each is probed once, and its absence costs one feature.
"""

import logging


def log_missing(project: str, cause: object, consequence: str) -> None:
    """The one line for a failed probe."""
    logging.getLogger("loopgroup").warning(
        "this release of %s has changed a private name that loopgroup uses (%s), so %s",
        project,
        cause,
        consequence,
    )
