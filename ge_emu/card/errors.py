"""A card's return codes, and the exceptions that end a call."""

import enum
from collections.abc import Hashable

from ge_emu.card.mistakes import Mistake


class Code(enum.IntEnum):
    """The code that a failed AscendCL call returns."""

    INVALID_PARAM = 100000
    REPEAT_INITIALIZE = 100002
    INVALID_FILE = 100003
    PARSE_FILE = 100006
    INVALID_DUMP_CONFIG = 100009
    INVALID_PROFILING_CONFIG = 100010
    FORMAT_NOT_MATCH = 100027
    REPEAT_FINALIZE = 100037
    RT_PARAM_INVALID = 107000
    INVALID_DEVICE = 107001
    CONTEXT_NULL = 107002
    STREAM_CONTEXT = 107003
    MODEL_CONTEXT = 107004
    STREAM_SUBSCRIBE = 107011
    THREAD_SUBSCRIBE = 107012
    STREAM_NOT_SUBSCRIBED = 107015
    MODEL_PATH = 145002
    MODEL_ID = 145003
    MODEL_DATA = 145006
    GEAR_INPUT = 145012
    NO_SUCH_GEAR = 145013
    NO_AIPP = 145015
    UNSUPPORTED_JPEG = 148052
    API_NOT_SUPPORTED = 200001
    FEATURE_UNSUPPORTED = 200006
    RT_FEATURE_UNSUPPORTED = 207000
    OUT_OF_MEMORY = 207001
    INTERNAL_ERROR = 500000
    FAILURE = 500001
    GE_FAILURE = 500002
    EVENT_NOT_COMPLETE = 507006
    CONTEXT_RELEASE = 507007
    MODEL_EXECUTE = 507011
    REPORT_TIMEOUT = 507012
    COPY_FAILED = 507013
    AI_CPU_EXCEPTION = 507018
    STREAM_TIMEOUT = 507046


class AclError(Exception):
    """A call fails with `code`, because of `mistake`. The binding returns the code.

    `subject` and `fields` are as in a `CardReport`. The failure is reported unless it `is_quiet`,
    which is for calls that correct applications make too.
    """

    def __init__(
        self,
        code: Code,
        mistake: Mistake,
        subject: Hashable = "",
        /,
        *,
        is_quiet: bool = False,
        **fields: object,
    ) -> None:
        super().__init__(code.name, mistake.name, subject)
        self.code = code
        self.mistake = mistake
        self.subject = subject
        self.is_quiet = is_quiet
        self.fields = fields

    def with_code(self, code: Code) -> "AclError":
        """The same mistake under another code. The result is never quiet."""
        return AclError(code, self.mistake, self.subject, is_quiet=False, **self.fields)

    def quietly(self) -> "AclError":
        """The same failure, for a call that returns it after it has been reported."""
        return AclError(self.code, self.mistake, self.subject, is_quiet=True, **self.fields)


class SegmentationFault(Exception):
    """The CPU touches device memory. A card returns no code for that: the process ends."""

    def __init__(self, subject: str) -> None:
        super().__init__(subject)
        self.subject = subject
