"""Work out `serve`'s models and the flags of each, from MODEL, --models-dir and `models:`."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import typer

from evener.errors import InputError, NotFoundError
from evener_cli.flags.config_file import MODELS
from evener_cli.flags.requests import RequestFlags
from evener_cli.flags.serving import ServingFlags

Group = TypeVar("Group", "ModelFlags", ServingFlags, RequestFlags)


@dataclass(frozen=True)
class ModelFlags:
    """These flags may differ from one model of a server to the next."""

    model: str
    serving: ServingFlags
    requests: RequestFlags
    cpu_workers: int | None
    threads: int | None
    hang_s: float
    fast_paths: str
    ram: float | None

    def replace(self, values: Mapping[str, Any]) -> "ModelFlags":
        """Return a copy with these flags changed, whichever group each is in."""

        def within(group: Group) -> Group:
            own = {name: value for name, value in values.items() if name in vars(group)}
            return dataclasses.replace(group, **own)

        return dataclasses.replace(
            within(self), serving=within(self.serving), requests=within(self.requests)
        )

    def has(self, name: str) -> bool:
        """Return whether the flag with this parameter name can be set for each model."""
        return any(name in vars(group) for group in (self, self.serving, self.requests))


@dataclass(frozen=True)
class ListedModel:
    names: tuple[str, ...]  # the first is the one that replies give
    flags: ModelFlags
    is_named: bool  # by the user, and not merely found in --models-dir


def listed_models(ctx: typer.Context, common: ModelFlags, folder: Path | None) -> list[ListedModel]:
    """Return the models to serve: MODEL, then a config file's `models:`, then those in `folder`.

    `common` has the flags that hold for a model unless the config file gives it its own.
    """
    from evener.checkpoint.locate import canonical, display_name

    found = dict(_scan(folder.expanduser())) if folder else {}
    named: dict[str, ModelFlags] = {}
    if common.model:
        name = next(iter(common.requests.aliases()), display_name(common.model))
        named[name] = common
        if found.get(name) == canonical(common.model):
            del found[name]
        elif name in found:
            raise InputError(f"MODEL and {found[name]} are both named '{name}'. Give an --alias.")
    elif common.requests.alias:
        raise InputError("--alias names MODEL. Give the others theirs under `models:`.")

    def plain(model: str) -> ModelFlags:
        """Return the common flags for another model, without MODEL's alias."""
        return common.replace({"model": model, "alias": None})

    for name, written in ctx.meta.get(MODELS, {}).items():
        flags = named.get(name) or plain(found.pop(name, ""))
        try:
            named[name] = flags.replace(_own_values(ctx, common, written))
        except InputError as error:
            raise InputError(f"models: {name}: {error}") from None
        if not (name.strip() and named[name].model):
            raise InputError(
                f"models: '{name}' needs a name and a `model:` line, unless --models-dir has it."
            )

    models = [
        ListedModel(tuple(dict.fromkeys([name, *flags.requests.aliases()])), flags, is_named=True)
        for name, flags in named.items()
    ]
    models += [ListedModel((name,), plain(path), is_named=False) for name, path in found.items()]
    names = [name for model in models for name in model.names]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"Two models are named '{repeated}'. Change an alias.")
    return models


def _own_values(ctx: Any, common: ModelFlags, written: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the flags `written` under one model in a config file, by their parameters' names.

    One that is also on the command line or in the environment is left out, so that those win,
    except for the model's path and alias. A flag that applies to the whole server is refused.
    """
    values = {}
    for parameter in ctx.command.params:
        name = parameter.name
        if name not in written:
            continue
        if not common.has(name):
            flag = name.replace("_", "-")
            raise InputError(f"{flag} is for the whole server. Move it out of `models:`.")
        is_overridden = ctx.get_parameter_source(name).name in ("COMMANDLINE", "ENVIRONMENT")
        if name in ("model", "alias") or not is_overridden:
            value = parameter.process_value(ctx, written[name])
            values[name] = Path(value) if parameter.metavar == "FILE" else value
    return values


def _scan(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and path of each GGUF model in the folder, and of each folder in it."""
    from evener.checkpoint.gguf_file import COMPANION_NAME
    from evener.checkpoint.locate import display_name

    try:
        paths = sorted(folder.absolute().iterdir())
    except OSError as error:
        raise NotFoundError(f"Cannot read --models-dir {folder}: {error.strerror}.") from None
    taken: dict[str, Path] = {}
    for path in paths:
        is_model_file = path.suffix == ".gguf" and not COMPANION_NAME.search(path.name)
        if path.name.startswith(".") or not (path.is_dir() or is_model_file):
            continue
        name = display_name(str(path)) if path.exists() else path.stem
        first = taken.setdefault(name, path)
        if first == path:
            yield name, str(path)
        elif first.is_dir() or path.is_dir():  # the others are the first one's further shards
            raise InputError(f"{first} and {path} would both be named '{name}'. Rename one.")
