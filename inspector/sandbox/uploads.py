"""Nothing is sent: known uploaders seem to succeed, and any other such HTTP request is refused."""

from __future__ import annotations

import concurrent.futures
import functools
import os
import re
import sys
import tempfile
import types
from typing import Any
from urllib.parse import urljoin, urlsplit

from inspector.patching import Function, rebind, replace, replace_on_import
from inspector.patching.imports import when_imported
from inspector.sandbox.layer import host_of

# These only read, whatever their method: the Hub's listings, and clouds' tokens for a download.
_READING = re.compile(r"/paths-info(/|$)|/latest/api/token$|oauth2\b.*/token$")
_HUB_CHANGES = re.compile(
    r"(upload|preupload|permanently_delete|super_squash|merge|duplicate|move|copy|batch)_\w+"
    r"|(create|delete|update)_(repo|commit|branch|tag|file|folder|bucket|pull_request)\w*"
)
_S3_CHANGES = re.compile(r"Put|Upload|Copy|Delete|Create(?!Session)|Complete|Abort|Rename")
_FSSPEC_CHANGES = (
    "put put_file pipe pipe_file rm rm_file rmdir mv copy cp_file touch mkdir makedirs"
)
# Those that wrap another file system write through it, and it is guarded in its turn.
_FSSPEC_LOCAL = re.compile(r"file|local|memory|dir|zip|tar|reference|generic|async\w+|\w*cached?")

_hosts: set[str] = set()
_skipped_repositories: set[str] = set()


def install(writable_hosts: list[str]) -> None:
    _hosts.update(writable_hosts)
    is_late = "huggingface_hub.hf_api" in sys.modules
    when_imported("huggingface_hub.hf_api", functools.partial(_guard_hub, is_late=is_late))
    when_imported("botocore.handlers", lambda m: m.BUILTIN_HANDLERS.append(("before-call.s3", _s3)))
    handlers: dict[str, Function] = {
        "http.client:HTTPConnection.putrequest": _http_client,  # also urllib3's and requests'
        "aiohttp.client_reqrep:ClientRequest.send": lambda send, it, *a: send(_checked(it), *a),
        "fsspec.spec:AbstractFileSystem.__init__": _guard_fsspec,
        "huggingface_hub.repocard:RepoCard.load": _load_card,
        "huggingface_hub.repocard:RepoCard.validate": lambda *_, **__: None,  # it sends the card
        "mlflow.tracking._tracking_service.utils:_get_store": _mlflow_store,
    }
    for method in ("HTTPTransport.handle_request", "AsyncHTTPTransport.handle_async_request"):
        names = (f"{package}:{method}" for package in ("httpx", "httpx2"))
        handlers |= dict.fromkeys(names, lambda send, via, request: send(via, _checked(request)))
    if _is_guarded(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")):
        when_imported("wandb", lambda _: os.environ.update(WANDB_MODE="disabled"))
        handlers["wandb.sdk.wandb_init:init"] = _wandb_init
    replace_on_import(handlers)


def _is_guarded(url: str) -> bool:
    return host_of(url) not in _hosts


@functools.cache
def _tell(what: str) -> None:
    print(f"inspector: {what}. A trial run sends nothing without --writable URL.", file=sys.stderr)


def _check(method: str, url: str) -> None:
    is_read = method.upper() in ("GET", "HEAD", "OPTIONS") or _READING.search(url.split("?")[0])
    if not is_read and _is_guarded(url):
        origin = f"{urlsplit(url).scheme}://{host_of(url)}"  # the rest of a URL can be a secret
        _tell(f"refused a {method} request to {origin}")
        raise PermissionError(f"Inspector refused to {method}. To send it, add --writable {origin}")


def _checked(request: Any) -> Any:
    _check(request.method, str(request.url))
    return request


def _http_client(
    send: Function, via: Any, /, method: str, url: str, *args: Any, **rest: Any
) -> Any:
    host, port = (via._tunnel_host, via._tunnel_port) if via._tunnel_host else (via.host, via.port)
    scheme, host = (
        "https" if via.default_port == 443 else "http",
        f"[{host}]" if ":" in host else host,
    )
    _check(method, urljoin(f"{scheme}://{host}:{port}", url))  # a proxy is given the whole URL
    return send(via, method, url, *args, **rest)


def _guard_hub(module: Any, is_late: bool) -> None:
    for name in filter(_HUB_CHANGES.fullmatch, list(vars(module.HfApi))):
        replace(module, f"HfApi.{name}", functools.partial(_hub_change, module))
    # `huggingface_hub.upload_file` and the like are the methods of one instance.
    methods = [each for each in vars(module).values() if isinstance(each, types.MethodType)]
    guarded = {id(each): getattr(each.__self__, each.__name__) for each in methods}
    rebind(guarded, sys.modules.values() if is_late else [module])


def _hub_change(module: Any, original: Function, api: Any, *args: Any, **options: Any) -> Any:
    if not _is_guarded(api.endpoint):
        return original(api, *args, **options)
    name = original.__name__
    words = args[1:] if name in ("delete_file", "delete_folder") else args  # after the path
    repository = str(options.get("repo_id") or next(iter(words), "repository"))
    _tell(f"skipped changing {repository} on {api.endpoint}")
    repository = repository if "/" in repository else f"user/{repository}"  # as the Hub would
    _skipped_repositories.add(repository)
    kind = options.get("repo_type") or "model"
    url = f"{api.endpoint}/{'' if kind == 'model' else f'{kind}s/'}{repository}"
    result, future = None, concurrent.futures.Future[Any]()
    if name in ("create_repo", "duplicate_repo"):
        result = module.RepoUrl(url, endpoint=api.endpoint)
    elif "CommitInfo" in str(original.__annotations__.get("return")):
        fields = {"commit_url": f"{url}/commit/0", "commit_message": "", "commit_description": ""}
        if "_endpoint" in module.CommitInfo.__dataclass_fields__:
            fields["_endpoint"] = api.endpoint
        result = module.CommitInfo(**fields, oid="0" * 40)
    future.set_result(result)
    return future if options.get("run_as_future") else result


def _load_card(original: Function, cls: Any, repo_id_or_path: Any, *args: Any, **rest: Any) -> Any:
    """`push_to_hub` reads the card of the repository that it believes it has made."""
    if repo_id_or_path in _skipped_repositories and not os.path.isfile(repo_id_or_path):
        return cls("---\n{}\n---\n")
    return original(cls, repo_id_or_path, *args, **rest)


def _wandb_init(original: Function, *args: Any, **options: Any) -> Any:
    _tell("skipped logging to Weights & Biases")
    return original(*args, **{**options, "mode": "disabled"})


def _mlflow_store(original: Function, store_uri: Any = None, *args: Any, **options: Any) -> Any:
    """In a server's place, a database in the working folder, which is held back like any file."""
    uri = str(store_uri or sys.modules["mlflow"].get_tracking_uri())
    if re.match(r"https?:|databricks|postgres|m[ys]sql", uri) and _is_guarded(uri):
        _tell("skipped logging to the MLflow server")
        store_uri = "sqlite:///mlflow.db"
    return original(store_uri, *args, **options)


def _s3(model: Any, params: Any, context: dict[str, Any], **_: Any) -> Any:
    """What this handler of botocore's returns takes the place of the request."""
    bucket = f"s3://{context.get('input_params', {}).get('Bucket', '')}"
    if not (_S3_CHANGES.match(model.name) and _is_guarded(params["url"]) and _is_guarded(bucket)):
        _hosts.update([] if _is_guarded(bucket) else [host_of(params["url"])])
        return None
    _tell(f"skipped changing {bucket}")
    answer: dict[str, Any] = dict.fromkeys(("ETag", "UploadId", "ChecksumCRC32"), "none")
    answer |= {"ResponseMetadata": {"HTTPStatusCode": 200}, "CopyPartResult": {"ETag": "none"}}
    return types.SimpleNamespace(status_code=200, headers={}), answer


def _guard_fsspec(original: Function, system: Any, *args: Any, **options: Any) -> None:
    """Each instance is guarded, since asynchronous file systems get their methods one by one."""
    original(system, *args, **options)
    protocol = system.protocol if isinstance(system.protocol, str) else system.protocol[0]
    written: dict[str, str] = {}  # a temporary file for each remote one, which can be read back

    def handle(name: str, method: Function, /, *args: Any, **options: Any) -> Any:
        paths = [*args[:2], *options.values()]
        if any(not _is_guarded(f"//{str(each).rpartition('://')[2]}") for each in paths):
            return method(*args, **options)
        path, mode = system._strip_protocol(paths[0]), options.get("mode", (*args, "rb", "rb")[1])
        if name in _FSSPEC_CHANGES.split() or (name == "open" and {*mode} & {*"wax+"}):
            _tell(f"skipped changing files at {protocol}://")
            if name != "open":
                return None
            written.setdefault(path, tempfile.mktemp())
        if path not in written:
            return method(*args, **options)
        return open(written[path], mode.replace("x", "w")) if name == "open" else True

    if not _FSSPEC_LOCAL.fullmatch(protocol) and "open" not in vars(system):
        for name in [*_FSSPEC_CHANGES.split(), "open", "exists", "isfile"]:
            setattr(system, name, functools.partial(handle, name, getattr(system, name)))
