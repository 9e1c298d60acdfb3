"""Types that the wire contracts share. Each refuses a huge value before looking into it."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from vllm_ext_ascend.decisions.questions import MAX_OPTIONS, MAX_TOTAL_OPTIONS
from vllm_ext_ascend.decisions.template import as_text

_MAX_FIELDS = 16


def at_most(limit: int, name: str, stated: int | None = None) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, list | dict) and len(value) > limit:
            raise ValueError(f"give at most {stated or limit} {name}, not {len(value)}")
        return value

    return BeforeValidator(check)


def _writable(content: Any) -> Any:
    if not isinstance(content, str | dict | list):
        raise ValueError("give a string, an object or an array")
    try:
        as_text(content).encode()
    except UnicodeEncodeError:
        raise ValueError("text holds half of a surrogate pair") from None
    except (RecursionError, TypeError):
        raise ValueError("this is not JSON, or is nested too deeply") from None
    return content


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("text must not be empty")
    return text


Content = Annotated[Any, AfterValidator(_writable), Field(description="Text or JSON.")]
String = Annotated[str, AfterValidator(_writable)]
Text = Annotated[String, AfterValidator(_not_blank)]
Salt = Annotated[String, Field(min_length=1, max_length=1024)]
# The scorer has the exact limit, which is higher for a fitted head of more classes.
FEW_OPTIONS = at_most(MAX_TOTAL_OPTIONS, "options", MAX_OPTIONS)


class Strict(BaseModel):
    # A misspelt field would silently change the answer.
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > _MAX_FIELDS:
            raise ValueError(f"it has {len(value)} fields; use only {', '.join(cls.model_fields)}")
        return value
