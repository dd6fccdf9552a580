"""Loading a configuration, and changing it as if its file had been written that way."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from inspector.results.errors import InspectorError, causes_of, describe, suggestion
from inspector.runtime.interception.patches import functions_replaced
from inspector.runtime.workloads.zoo.common import OWN_FACTORY, library

Key = tuple[str, ...]  # the names that lead to a field

# These say how the model runs. No field is derived from them, and a file cannot hold them all.
_SWITCHES = {
    "attn_implementation": "_attn_implementation",
    "experts_implementation": "_experts_implementation",
    "use_cache": "use_cache",
}
_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size".split()
_DEPTH = re.compile(r"layers?$|^depth$")
_PER_LAYER = re.compile(r"layer|block|pattern|window|intermediate_size|heads|compress_ratios")


def configured(name: str, settings: Mapping[str, Any]) -> Any:
    config, written = load(name)
    for key in settings:
        _check_field(name, config, key)
    switches = {key: v for key, v in settings.items() if key.rpartition(".")[2] in _SWITCHES}
    changes = {
        _stored_as(config, key): [value] if key == "architectures" and type(value) is str else value
        for key, value in settings.items()
        if key not in switches
    }
    try:
        if changes:
            with quiet():
                config = _changed(config, written, changes)
        for _, part in parts(config):
            part.use_cache = False
        for key, value in switches.items():
            *path, last = key.split(".")
            setattr(_at(config, tuple(path)), _SWITCHES[last], value)
    except InspectorError:
        raise
    except Exception as error:
        shown = ", ".join(f"{key} to {value!r}" for key, value in settings.items())
        raise InspectorError(
            f"Cannot set {shown} ({describe(error)}). Give another value, or also set the fields "
            "that have to agree with it."
        ) from error
    return config


def refuse_quantization(name: str, config: Any) -> None:
    """Refuse a quantized configuration. Only `from_pretrained` quantizes, and it needs weights."""
    for path, part in parts(config):
        if quantization := getattr(part, "quantization_config", None):
            method = isinstance(quantization, dict) and quantization.get("quant_method")
            raise InspectorError(
                f"{name} has a quantization_config{f' ({method})' if method else ''}, but hf: "
                "builds unquantized weights, which take other amounts of memory. To measure those, "
                f"add --set {'.'.join((*path, 'quantization_config'))}=none. To measure the "
                f"quantized model, load it yourself. {OWN_FACTORY}"
            )


def parts(config: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """A configuration, and those nested in it."""
    yield path, config
    for name, value in vars(config).items():
        if _is_config(value):
            yield from parts(value, (*path, name))


def field_names(config: Any) -> list[str]:
    keys = (
        ".".join((*path, name))
        for path, part in parts(config)
        for name in (*part.to_dict(), *part.attribute_map)
    )
    return [key for key in keys if has_field(config, key)]


def has_field(config: Any, key: str) -> bool:
    *path, last = key.split(".")
    owner = _at(config, tuple(path))
    return _is_config(owner) and (
        last in (*_SWITCHES, "quantization_config", *vars(owner)) or hasattr(owner, last)
    )


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers for what is only tried, whose warnings would mislead."""
    logger = logging.getLogger("transformers")
    before = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(before)


def load(name: str) -> tuple[Any, dict[str, Any]]:
    """The configuration, and the fields that its file gives."""
    transformers, path = library("transformers", "hf: targets"), Path(name).expanduser()
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InspectorError(f"There is no folder {name}. Give one that holds a config.json.")
    source = path if path.exists() else name
    try:
        with functions_replaced([(json, "loads", _lenient)]):
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            return config, config.get_config_dict(source, local_files_only=True)[0]
    except Exception as error:
        raise _unreadable(name, error) from error


def _lenient(loads: Any, args: Any, kwargs: Any) -> Any:
    """Parse text as bytes, which may start with the byte order mark that Windows' editors add."""
    text, *others = args
    return loads(text.encode() if isinstance(text, str) else text, *others, **kwargs)


def _unreadable(name: str, error: BaseException) -> InspectorError:
    remedy = "Give the name of a model on huggingface.co, or a folder with a config.json."
    for cause in causes_of(error):
        if type(cause).__name__ == "GatedRepoError":
            return InspectorError(
                f"{name} is a gated model. Accept its terms at https://huggingface.co/{name} and "
                "run `hf auth login`, or give a folder with its config.json."
            )
        if type(cause).__name__ == "RepositoryNotFoundError":
            remedy += " For a private model, run `hf auth login` first."
        if isinstance(cause, json.JSONDecodeError | UnicodeDecodeError):
            fault = cause if isinstance(cause, json.JSONDecodeError) else "it is not in UTF-8"
            return InspectorError(
                f"The config.json of {name} is not valid JSON: {fault}. Mend it, and save it as "
                "UTF-8."
            )
    return InspectorError(
        f"Cannot load the configuration of {name!r} ({describe(error)}). {remedy}"
    )


def _is_config(value: Any) -> bool:
    return hasattr(type(value), "attribute_map")


def _at(config: Any, key: Key) -> Any:
    for name in key:
        # `vars` comes first because a field that differs between layers refuses to be read.
        own = getattr(config, "__dict__", {})
        config = own[name] if name in own else getattr(config, name, None)
    return config


def _check_field(name: str, config: Any, key: str) -> None:
    inner = [".".join((*path, key)) for path, part in parts(config) if path and key in vars(part)]
    if has_field(config, key):
        # Files of composite models often repeat a part's size at the top, where nothing reads it.
        declared = _declared(config)
        if not (inner and key in _SIZES and declared and key not in declared):
            return
    hint = f" Did you mean {' or '.join(map(repr, inner))}?" if inner else ""
    raise InspectorError(
        f"The configuration of {name} has no field {key!r}."
        f"{hint or suggestion(key, field_names(config))} Its config.json lists the fields."
    )


def _declared(config: Any) -> set[str]:
    """The fields that its class knows. Early releases of transformers 5 do not tell."""
    if not dataclasses.is_dataclass(config):
        return set()
    return {
        *(field.name for field in dataclasses.fields(config)),
        *vars(type(config)),
        *_at(config, ("attribute_map",)),
    }


def _stored_as(config: Any, dotted: str) -> Key:
    """A field's key without aliases: GPT-2 stores `hidden_size` as `n_embd`."""
    key: Key = ()
    for name in dotted.split("."):
        key += (_at(config, key).attribute_map.get(name, name),)
    return key


def _changed(config: Any, written: dict[str, Any], changes: dict[Key, Any]) -> Any:
    fields = copy.deepcopy(written)
    for key in changes:
        _spell_out(config, fields, key)
    _drop_derived(config, fields, set(changes))
    for key in changes:
        if _DEPTH.search(key[-1]):
            _resize_lists(_section(fields, key), key, _at(config, key), changes)
    result = _built(config, fields, changes)
    for key, value in changes.items():
        got = _at(result, key)
        if got != value and not _is_config(got) and _is_ignored(config, fields, changes, key, got):
            setattr(_at(result, key[:-1]), key[-1], value)
            if _at(result, key) != value:
                raise ValueError(f"{'.'.join(key)} is computed from other fields")
    return result


def _is_ignored(
    config: Any, fields: dict[str, Any], changes: dict[Key, Any], key: Key, got: Any
) -> bool:
    """Whether the class computes a field whatever it is given, and does not merely tidy it."""
    try:
        return bool(_at(_built(config, fields, changes | {key: _at(config, key)}), key) == got)
    except Exception:
        return False


def _section(fields: dict[str, Any], key: Key) -> dict[str, Any]:
    for name in key[:-1]:
        fields = fields[name]
    return fields


def _built(config: Any, fields: dict[str, Any], changes: Mapping[Key, Any]) -> Any:
    fields = copy.deepcopy(fields)
    for key, value in changes.items():
        section = _section(fields, key)
        section[key[-1]] = copy.deepcopy(value)
        if key[-1] == "num_labels":
            section.pop("id2label", None)
            section.pop("label2id", None)
    cls = type(config)
    # The inherited `from_dict` only adds a line for the log, which takes most of the time.
    return cls.from_dict(fields) if "from_dict" in vars(cls) else cls(**fields)


def _spell_out(config: Any, fields: dict[str, Any], key: Key) -> None:
    """Gives `fields` the sections that lead to `key`, and no second spelling of it."""
    for name in key:
        part = _at(config, (name,))
        # CLIP's older files have a section twice, and this one wins.
        legacy = [f"{name}_dict"] if _is_config(part) else []
        aliases = [alias for alias, stored in config.attribute_map.items() if stored == name]
        for other in (*aliases, *legacy):
            if fields.pop(other, None) is not None:
                fields[name] = part.to_dict() if _is_config(part) else part
        if not _is_config(part):
            return
        if not isinstance(fields.get(name), dict) or not fields[name]:
            fields[name] = part.to_dict()
        config, fields = part, fields[name]


def _drop_derived(config: Any, fields: dict[str, Any], changed: set[Key]) -> None:
    """Remove the fields of a saved file that the class would derive without them."""
    wanted = _built(config, fields, {}).to_dict()

    def without(section: dict[str, Any], names: list[str]) -> None:
        taken = {name: section.pop(name) for name in names}
        with contextlib.suppress(Exception):
            if _built(config, fields, {}).to_dict() == wanted:
                return
        section.update(taken)
        if len(names) > 1:  # by halves, since most fields of a long file are defaults
            without(section, names[: len(names) // 2])
            without(section, names[len(names) // 2 :])

    def visit(section: dict[str, Any], path: Key) -> None:
        kept = {key[len(path)] for key in changed if key[: len(path)] == path != key}
        names = [name for name in section if name not in (*kept, "model_type")]
        # Of two fields that give each other, as a list and its length do, the list is derived.
        without(section, [name for name in names if isinstance(section[name], list | tuple | dict)])
        without(
            section, [name for name in names if isinstance(section.get(name), int | float | str)]
        )
        for name, value in list(section.items()):
            if isinstance(value, dict) and _is_config(_at(config, (*path, name))):
                visit(value, (*path, name))

    visit(fields, ())


def _resize_lists(section: dict[str, Any], key: Key, old: Any, changes: dict[Key, Any]) -> None:
    """A list that the file gives layer by layer is cut short, or goes on in its pattern."""
    new = changes[key]
    if not (type(old) is type(new) is int and new > 0):
        return
    for name, items in section.items():
        if (*key[:-1], name) in changes:
            continue
        if name == "per_layer_config" and isinstance(items, dict):
            section[name] = {index: item for index, item in items.items() if int(index) < new}
        if not (isinstance(items, list) and len(items) == old and _PER_LAYER.search(name)):
            continue
        if all(type(item) is int for item in items) and items == sorted(set(items)) and old > 1:
            continue  # it holds the numbers of layers, or sizes that grow by stages
        periods = (n for n in range(1, max(old // 2, 1) + 1) if items[n:] == items[:-n])
        if period := old if new <= old else next(periods, None):
            section[name] = [items[index % period] for index in range(new)]
        else:
            raise InspectorError(
                f"The configuration's {name} lists {old} layers in no pattern that repeats. Give "
                f"it for {new} layers, with --set {'.'.join((*key[:-1], name))}=[...]."
            )
