"""Settings that name the user's own Python code."""

import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo
from pydantic_core import core_schema

from nnode.errors import ConfigError

IMPORT_PATH = re.compile(r"[\w.]+:[\w.<>]+")


class Code:
    """A callable, given as an object or as `module:name`. Nothing is imported until it is used."""

    def __init__(self, path: str, folder: Path | None = None, target: Callable | None = None) -> None:
        self.path = path
        self.folder = folder
        self.target = target

    def load(self, key: str | None = None) -> Callable:
        """Import and return the callable. `key` is the setting that an error names.

        Its module may lie beside the config, in the working folder or on Python's path.
        """
        if self.target is None:
            before = list(sys.path)
            sys.path[:0] = [str(self.folder or Path.cwd()), str(Path.cwd())]
            try:
                self.target = pkgutil.resolve_name(self.path)
            except (ImportError, AttributeError, ValueError, SyntaxError) as error:
                places = "Modules are found beside the config, in the working folder and on PYTHONPATH."
                raise ConfigError(f"{self.path} cannot be imported: {error}. {places}", key) from error
            finally:
                sys.path[:] = before
        if not callable(self.target):
            raise ConfigError(f"{self.path} is not a function or a class.", key)
        return self.target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return self.path

    @classmethod
    def of(cls, value: object, folder: Path | None = None) -> Code:
        """Return the `Code` for a callable or an import path. `folder` is the config's."""
        if isinstance(value, Code):
            return value
        if callable(value):
            named = value if hasattr(value, "__qualname__") else type(value)
            return cls(f"{named.__module__}:{named.__qualname__}", target=value)
        if isinstance(value, str) and IMPORT_PATH.fullmatch(value):
            return cls(value, folder)
        raise ValueError("must be an import path such as my_module:my_function")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        def validate(value: object, info: ValidationInfo) -> Code:
            return cls.of(value, (info.context or {}).get("folder"))

        def serialize(value: object) -> object:
            return value.path if isinstance(value, Code) else value

        return core_schema.with_info_plain_validator_function(
            validate,
            serialization=core_schema.plain_serializer_function_ser_schema(serialize, when_used="json"),
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, str]:
        return {"type": "string", "format": "module:name", "pattern": f"^{IMPORT_PATH.pattern}$"}
