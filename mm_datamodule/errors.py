"""The errors that a user can mend. Any other exception is a programming error, and is never skipped."""

from mm_datamodule.types.text import for_message


class UserError(ValueError):
    """Something that the user can mend; the command line prints it without a traceback."""

    def __init__(self, message: object = "") -> None:
        super().__init__(for_message(str(message)))


class ConfigError(UserError):
    """A setting, a mixture or a registry is wrong."""


class DataError(UserError):
    """The data cannot be used as it is, and the run stops."""


class AmbiguousRowError(DataError):
    """A row can be read in several ways, and the dataset's options must say which. It is never skipped."""


class BadSampleError(UserError):
    """One row is unusable. The message gives the cause alone: whoever knows the file and row adds them."""


class MediaError(BadSampleError):
    """A row's media file is unreadable. The file may be mended while the row stays as it is."""


class MissingMediaError(MediaError):
    """A row's media file does not exist."""
