"""The version check that all stored formats share."""

from kd_vision.utils.errors import UserError


def check_format_version(description: str, version: int, supported_version: int) -> None:
    """Reject a file from a later release. `description` names it, as in "the model a.onnx"."""
    if version > supported_version:
        raise UserError(
            f"{description} has format version {version}, and this kd_vision reads up to "
            f"{supported_version}: upgrade kd_vision"
        )
