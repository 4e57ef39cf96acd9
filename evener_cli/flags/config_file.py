"""`--config FILE` reads flags from YAML or JSON. The command line and variables override them."""

import inspect
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from evener.errors import InputError
from evener.records import did_you_mean, read_text
from evener_cli.flags import access, variable
from evener_cli.flags.llama_server import ADVICE

MODELS = "models"  # the key in the file, and in the context's `meta` for what it held

# People also write `name = value`, and `--name value` as on a command line.
_ASSIGNMENT = re.compile(r"^(?:(?:--)?(\w[\w-]*)[ \t]*[:=]|--(\w[\w-]*))[ \t]*", re.MULTILINE)
_RUNS_ON = re.compile(r"\s(--?[a-z]|\\$)")
# YAML takes a value that starts so for a tag, an anchor or a comment.
_MARKUP = re.compile(r"\s*:[ \t]*(?:[!&]|#\S)")
_FORM = "Write one flag a line, as in `context: 128k`."
_MODELS_FORM = "under `models:`, write each model's name and a colon, and indent its flags."
_QUOTE = "Put a value that starts with a mark, such as ! # & or *, in quotes."


def with_config_flag(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--config` to a command."""
    flag = typer.Option(
        "--config",
        envvar=variable("config"),
        help="Take flags from this YAML or JSON file.",
        metavar="FILE",
        callback=_load,
        is_eager=True,
    )
    config = inspect.Parameter(
        "config",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[Path | None, flag],
    )

    def configured(config: Path | None, **values: Any) -> None:
        """Run the command without `config`, whose callback has already applied the file."""
        command(**values)

    parameters = [*inspect.signature(command).parameters.values(), config]
    configured.__name__ = command.__name__
    configured.__doc__ = command.__doc__
    configured.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    configured.__annotations__ = {each.name: each.annotation for each in parameters}
    return configured


def _load(context: typer.Context, path: Path | None) -> None:
    """Make the file's flags the command's defaults, before any other flag is parsed."""
    os.environ.pop(variable("config"), None)  # child processes get the flags that are theirs
    if path is None:
        return
    text, root = _read(path)
    context.default_map = _flags(context, path, text, root, is_top_level=True)


def _flags(
    context: typer.Context, path: Path, text: str, root: yaml.Node | None, is_top_level: bool
) -> dict[str, Any]:
    """Return the checked values of `root`, a YAML mapping of flags, by their parameters' names.

    `text` is the whole file. If `root` is its top level, a `models:` section goes into
    `context.meta`. A flag that only other commands have is skipped, with a warning.
    """
    own = _by_name(context.command)
    values = dict[str, Any]()
    group: Any = context.find_root().command
    of_any_command = {name for each in group.commands.values() for name in _by_name(each)}
    for line, name, node in _entries(path, text, root):
        where = f"{path}, line {line}"
        if name == MODELS and is_top_level and "models-dir" in own:
            if MODELS in context.meta:
                raise InputError(f"{where}: {name} is given twice.")
            context.meta[MODELS] = _models(context, path, text, node)
            continue
        if name == "config":
            raise InputError(f"{where}: one config file cannot name another.")
        if (parameter := own.get(name)) is None:
            if name not in of_any_command | {MODELS}:
                raise InputError(f"{where}: '{name:.60}' is not a flag.{_remedy(name, own)}")
            typer.echo(f"{where}: skipping {name}, which `{context.info_name}` lacks.", err=True)
            continue
        if parameter.name in values:
            raise InputError(f"{where}: {name} is given twice.")
        try:
            values[parameter.name] = _value(node, parameter)
            if values[parameter.name] is not None:
                parameter.process_value(context, values[parameter.name])
        except typer.BadParameter as error:
            raise InputError(f"{where}: {name}: {error.message}") from None
    return {name: value for name, value in values.items() if value is not None}


def _models(
    context: typer.Context, path: Path, text: str, root: yaml.Node
) -> dict[str, dict[str, Any]]:
    """Return each model's flags, by its name. A plain value is short for `model: VALUE`."""
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}, line {root.start_mark.line + 1}: {_MODELS_FORM}")
    models = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or isinstance(node, yaml.SequenceNode):
            raise InputError(f"{where}: {_MODELS_FORM}")
        if key.value in models:
            raise InputError(f"{where}: the model {key.value:.60} is given twice.")
        if isinstance(node, yaml.ScalarNode):
            model = yaml.ScalarNode(key.tag, "model", key.start_mark, key.end_mark)
            node = yaml.MappingNode(root.tag, [(model, node)])
        models[key.value] = _flags(context, path, text, node, is_top_level=False)
    return models


def _by_name(command: Any) -> dict[str, Any]:
    """Return a command's parameters by flag, without dashes. An argument has its own name."""
    return {name.removeprefix("--"): each for each in command.params for name in each.opts}


def _remedy(name: str, own: dict[str, Any]) -> str:
    """Advise on an unknown key: say what replaces llama-server's flag, or suggest one of `own`."""
    advice = ADVICE.get(f"--{name}") or ADVICE.get(f"-{name}")
    return f" It is llama-server's: {advice}." if advice else did_you_mean(name, own)


def _read(path: Path) -> tuple[str, yaml.Node | None]:
    """Return the file's text and its YAML nodes, whose values are still text.

    YAML itself would read `off` as false, and `010` as 8. Lines such as `top-k = 40` and
    `--top-k 40` are first rewritten as `top-k: 40`, in the returned text too.
    """
    text = read_text(path).expandtabs(4).replace("\N{NO-BREAK SPACE}", " ")
    text = _ASSIGNMENT.sub(r"\1\2: ", text)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{where}: this is not YAML. {_FORM} {_QUOTE}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no flags. {_FORM}")
    return text, root


def _entries(path: Path, text: str, root: yaml.Node | None) -> Iterator[tuple[int, str, yaml.Node]]:
    """Yield the line number, flag name and value node of each entry in the mapping `root`.

    Keys such as `EVENER_TOP_K` and `--top-k` both give `top-k`. `text` is the whole file.
    """
    for key, node in root.value if root else ():
        name = re.sub(r"[_ ]", "-", str(key.value).lower()).lstrip("-").removeprefix("evener-")
        line = key.start_mark.line + 1
        is_empty = isinstance(node, yaml.ScalarNode) and not node.value
        if node.tag.startswith("!") or (is_empty and _MARKUP.match(text, key.end_mark.index)):
            raise InputError(f"{path}, line {line}: YAML drops the value of {name:.60}. {_QUOTE}")
        yield line, name, node


def _value(node: yaml.Node, parameter: Any) -> str | list[str] | None:
    """Return a value as it would be typed after its flag, or None to leave the flag unset."""
    if isinstance(node, yaml.MappingNode):
        if parameter.metavar != "JSON":
            raise typer.BadParameter("it takes a plain value, and not names with values.")
        try:
            return json.dumps(yaml.safe_load(yaml.serialize(node)), default=str)
        except (yaml.YAMLError, TypeError, ValueError):
            raise typer.BadParameter("it is not a JSON object.") from None
    is_switch = getattr(parameter, "is_flag", False)
    if parameter.name in access.GUARDS and (node.tag.endswith(":null") or not node.value):
        raise typer.BadParameter("it is empty. Give it a value, or take the line out.")
    if node.tag.endswith(":null"):  # a switch is on where it is named alone
        return "true" if is_switch and not node.value else None
    items: list[Any] = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise typer.BadParameter("its list must hold plain values.")
    if any(map(_runs_on, items)):
        raise typer.BadParameter(f"its value runs on, into what may be another flag. {_FORM}")
    texts = [item.value for item in items]
    if parameter.name not in access.SECRETS:
        texts = [re.sub("^~(?=/)", lambda _: str(Path.home()), text) for text in texts]
    return texts if parameter.multiple else ",".join(texts)


def _runs_on(item: yaml.ScalarNode) -> bool:
    """Return whether YAML has joined another flag, such as an indented line, to this value."""
    spans_lines = item.start_mark.line != item.end_mark.line
    return not item.style and (spans_lines or _RUNS_ON.search(item.value) is not None)
