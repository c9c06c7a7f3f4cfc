"""The errors that Gatherless raises on purpose. Each message gives the cause and the fix."""


class GatherlessError(Exception):
    """The base of every error below."""


class InputError(GatherlessError, ValueError):
    """An argument or a logged value is unusable. Rows logged earlier stay good."""


class SetupError(GatherlessError, RuntimeError):
    """The ranks cannot safely tell who they are, or which attempt they belong to."""


class WriteError(GatherlessError, OSError):
    """A shard or record could not be stored, so this rank does not commit."""


class ResultTimeout(GatherlessError, TimeoutError):
    """The result did not arrive in time. It may still arrive."""


class EvaluationFailed(GatherlessError):
    """The evaluation is damaged or inconsistent, and has no number."""
