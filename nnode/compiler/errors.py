"""Why a function cannot be compiled. Callers catch these and run the function on torch instead."""

CHANGING = "it depends on Python state that changes from call to call"


class Unsupported(Exception):
    """The function does something that has no compiled form.

    The message completes the sentence "The function runs on torch because ...".
    """


class MixesRows(Unsupported):
    """The result for one row of the batch depends on another row."""

    def __init__(self) -> None:
        super().__init__("it mixes the rows of the batch")
