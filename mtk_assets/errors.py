"""The failures that users can act on. Commands and assets show them as one message, with no traceback."""

from mtk_assets.redaction import printable, redacted

WORKAROUND = 'Workaround: use --path reference, or the setting path = "reference".'

_WRONG_PATH = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)


class MtkError(Exception):
    """A run that could not finish."""

    exit_code = 1
    transient = False  # whether trying again may help

    def __str__(self) -> str:
        return printable(super().__str__())


class CheckFailed(MtkError):
    """A result that could not be shown to be right."""


class Mismatch(CheckFailed):
    """A result that was shown to be wrong."""


class OutOfMemory(MtkError):
    """A batch that does not fit on its device."""


class InputError(MtkError):
    """A file, flag or setting that cannot be used."""

    exit_code = 2

    def __init__(self, subject: object, cause: str) -> None:
        self.subject, self.cause = redacted(str(subject)), redacted(cause)
        super().__init__(self.subject, self.cause)

    def __str__(self) -> str:
        return printable(f"{self.subject}: {self.cause}")


class Unreachable(InputError):
    """An input that a server did not deliver. Unlike other bad input, it is worth asking for again."""

    transient = True


class Unsuitable(InputError):
    """An intact file with nothing in it for this tokenizer, such as a silent film for speech. Bulk runs skip it."""


def from_os_error(error: OSError) -> MtkError:
    """A wrong path is bad input. Any other fault of the system may be transient."""
    subject, cause = error.filename2 or error.filename or "I/O error", f"{brief(error)}."
    if isinstance(error, _WRONG_PATH):
        return InputError(subject, cause)
    fault = MtkError(f"{subject}: {cause}")
    fault.transient = True
    return fault


def brief(error: BaseException) -> str:
    """A library's error as part of one of our sentences."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    lines = redacted(text).splitlines()
    return (lines[-1] if "Traceback" in text else lines[0]).rstrip(". ")  # TorchScript quotes a traceback first
