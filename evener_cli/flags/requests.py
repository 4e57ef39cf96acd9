"""These flags name the model for clients, and give requests their defaults."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import TypeAdapter, ValidationError

from evener.errors import InputError
from evener.pipeline.step import ALL_TOKENS, Sampling
from evener.records import check_range, read_text
from evener_cli.flags import option, size

if TYPE_CHECKING:
    from gateway.settings import Defaults

_PANEL = "Defaults for requests"
_UNSET = (None, -1)  # llama-server's flags take -1 for that


def _option(name: str, text: str, metavar: str = "F") -> Any:
    """Declare a flag that gives requests a default. `text` is its help, and F means a float."""
    return option(name, text, metavar, _PANEL)


def _tokens(name: str, text: str) -> Any:
    """Declare a request default that is a number of tokens, such as 4k. `text` is its help."""
    return option(name, text, "N", _PANEL, size)


@dataclass(frozen=True, kw_only=True)
class RequestFlags:
    alias: Annotated[
        str | None, option("alias", "The model's name for clients.", "NAME,...", "Service")
    ] = None
    log_prompts: Annotated[
        Path | None,
        option(
            "log-prompts", "Append each rendered prompt and raw reply to this.", "FILE", "Service"
        ),
    ] = None
    temperature: Annotated[float | None, _option("temperature", "Else the model's, or 1.")] = None
    top_k: Annotated[int | None, _option("top-k", "Else the model's. 0 keeps all.", "N")] = None
    top_p: Annotated[float | None, _option("top-p", "Else the model's, or 1.")] = None
    min_p: Annotated[float | None, _option("min-p", "Else the model's, or 0.")] = None
    top_n_sigma: Annotated[float | None, _option("top-n-sigma", "0 keeps all.")] = None
    repeat_penalty: Annotated[
        float | None, _option("repeat-penalty", "Else the model's, or 1.")
    ] = None
    presence_penalty: Annotated[float | None, _option("presence-penalty", "-2 to 2.")] = None
    frequency_penalty: Annotated[float | None, _option("frequency-penalty", "-2 to 2.")] = None
    repeat_last_n: Annotated[
        int | None, _tokens("repeat-last-n", "The latest tokens that penalties count; else all.")
    ] = None
    typical_p: Annotated[float | None, _option("typical-p", "1 keeps all.")] = None
    xtc_probability: Annotated[
        float | None, _option("xtc-probability", "Else the model's, or 0.")
    ] = None
    xtc_threshold: Annotated[
        float | None, _option("xtc-threshold", "Else the model's, or 0.1.")
    ] = None
    dry_multiplier: Annotated[
        float | None, _option("dry-multiplier", "Penalises repeated sequences. Try 0.8.")
    ] = None
    dry_base: Annotated[float | None, _option("dry-base", "Else 1.75.")] = None
    dry_allowed_length: Annotated[int | None, _tokens("dry-allowed-length", "Else 2.")] = None
    dry_penalty_last_n: Annotated[
        int | None, _tokens("dry-penalty-last-n", "DRY's window; else 64. -1 is all.")
    ] = None
    dry_sequence_breakers: Annotated[
        str | None, _option("dry-sequence-breakers", "A list of texts that end a repeat.", "JSON")
    ] = None
    seed: Annotated[int | None, _option("seed", "Else a random one for each request.", "N")] = None
    max_tokens: Annotated[
        int | None, _tokens("max-tokens", "The longest reply; else what the context leaves.")
    ] = None
    reasoning: Annotated[
        Literal["on", "off", "auto"],
        _option("reasoning", "auto leaves it to the chat template.", "on|off|auto"),
    ] = "auto"
    reasoning_effort: Annotated[
        str | None, _option("reasoning-effort", "From minimal to max.", "LEVEL")
    ] = None
    reasoning_budget: Annotated[
        int | None, _tokens("reasoning-budget", "Close the reasoning after this many tokens.")
    ] = None
    chat_template_file: Annotated[
        Path | None, _option("chat-template-file", "A Jinja template, for the model's.", "FILE")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, _option("chat-template-kwargs", "Variables for the template.", "JSON")
    ] = None

    def aliases(self) -> tuple[str, ...]:
        return tuple(name for part in (self.alias or "").split(",") if (name := part.strip()))

    def defaults(self) -> "Defaults":
        """Check the flags, and return the settings that a request gets where it gives none."""
        from gateway.settings import Defaults
        from gateway.text.chat import EFFORTS

        if (effort := self.reasoning_effort) not in (None, "default", *EFFORTS):
            raise InputError(
                f"--reasoning-effort is '{effort}'. Write one of {', '.join(EFFORTS)}, or use "
                "--reasoning off."
            )
        thinking = None if self.reasoning == "auto" else self.reasoning == "on"
        return Defaults(
            sampling=self._sampling(),
            dry_sequence_breakers=self._breakers(),
            seed=None if self.seed in _UNSET else self.seed,
            max_tokens=_count("--max-tokens", self.max_tokens, minimum=1),
            thinking=False if self.reasoning_budget == 0 else thinking,
            effort=None if effort == "default" else effort,
            reasoning_budget=_count("--reasoning-budget", self.reasoning_budget),
            chat_template=self._chat_template(),
            template_variables=self._template_variables(),
        )

    def _sampling(self) -> dict[str, Any]:
        """Return the checked sampling settings that were given, by `Sampling`'s names."""
        dry_window = self.dry_penalty_last_n
        names = {field.name for field in dataclasses.fields(Sampling)} - {"seed"}
        values = {name: value for name, value in vars(self).items() if name in names} | {
            "repetition_penalty": self.repeat_penalty,
            "repeat_last_n": _count("--repeat-last-n", self.repeat_last_n),
            "top_k": self.top_k and max(0, self.top_k),
            "top_n_sigma": self.top_n_sigma and max(0, self.top_n_sigma),
            "dry_penalty_last_n": ALL_TOKENS if dry_window == -1 else dry_window,
        }
        given: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        Sampling(**given)  # which checks their ranges
        return given

    def _breakers(self) -> list[str] | None:
        """Parse --dry-sequence-breakers, which is a JSON list of strings."""
        from gateway.text.breakers import check_breakers

        if self.dry_sequence_breakers is None:
            return None
        try:
            texts = TypeAdapter(list[str]).validate_json(self.dry_sequence_breakers)
        except ValidationError:
            raise InputError(
                f"--dry-sequence-breakers is {self.dry_sequence_breakers}. Write a JSON list of "
                r"""strings, as in '["\n", ":"]'."""
            ) from None
        check_breakers(texts)
        return texts

    def _chat_template(self) -> str | None:
        """Return the source in --chat-template-file, and refuse one that is no usable template."""
        from gateway.text.chat_template import ChatTemplate

        if (path := self.chat_template_file) is None:
            return None
        source = read_text(path)
        if "{{" not in source:
            raise InputError(f"{path} is not a Jinja chat template: it has no {{{{ ... }}}}.")
        if re.match(r'\s*\{\s*"', source):
            raise InputError(f"{path} is JSON. Put its chat_template, unescaped, in a file.")
        if fault := ChatTemplate(source, {}).fault:
            raise InputError(f"{path} {fault}.")
        return source

    def _template_variables(self) -> dict[str, Any]:
        try:
            if isinstance(variables := json.loads(self.chat_template_kwargs or "{}"), dict):
                return variables
        except ValueError:
            pass
        raise InputError(
            f"--chat-template-kwargs is {self.chat_template_kwargs}. Write a JSON object, as in "
            """'{"enable_thinking": false}'."""
        )


def _count(flag: str, tokens: int | None, minimum: int = 0) -> int | None:
    """Return a flag's checked number of tokens, or None if it is unset or -1."""
    if tokens in _UNSET:
        return None
    check_range(flag, tokens, minimum, 2**31)
    return tokens
