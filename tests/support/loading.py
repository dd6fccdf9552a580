"""What the tests of models without weights share. Each loads them in one emulating child."""

import contextlib
import gc
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse
from pathlib import Path

import torch

from tests.support.paths import ROOT

COMMIT = "0" * 40


def played(file, folder, **variables):
    """Run a test file as a program on an emulated GPU, and give what it wrote to `seen.json`."""
    emulate = [sys.executable, "-m", "inspector", "emulate", "--gpu", "h100"]
    emulate += ["--writable", folder, "--", sys.executable, file, folder]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    defaults = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "PYTHONPATH": path}
    subprocess.run(emulate, env=os.environ | defaults | variables, check=True)
    return json.loads((folder / "seen.json").read_text())


@contextlib.contextmanager
def own_loader(base):
    """`from_pretrained` as the library wrote it."""
    ours = vars(base)["from_pretrained"]
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or the order of allocations varies
    base.from_pretrained = classmethod(ours.__func__.__wrapped__)
    try:
        yield
    finally:
        base.from_pretrained = ours
        del os.environ["HF_DEACTIVATE_ASYNC_LOAD"]


def on_the_gpu(load):
    """The model, and each allocation that loading it made, with its weights and its buffers."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    model = load()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    return model, {
        "allocations": [(event["action"], event["size"]) for event in trace],
        "weights": [
            (name, str(each.dtype), str(each.device), each.shape, each.stride(), each.requires_grad)
            for name, each in model.named_parameters()
        ],
        "buffers": {name: each.tolist() for name, each in model.named_buffers()},
    }


def peak_ram():
    """Not from `getrusage`, whose figure starts at the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


class _Hub(http.server.BaseHTTPRequestHandler):
    """The repository `me/NAME` is the folder NAME."""

    def do_GET(self):
        parts = urllib.parse.unquote(urllib.parse.urlparse(self.path).path).split("/")[1:]
        if parts[0] == "api":
            return self.describe(self.server.folder / parts[3], is_tree="tree" in parts[4:5])
        if not (file := self.server.folder.joinpath(parts[1], *parts[4:])).is_file():
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply(file.read_bytes())

    do_HEAD = do_GET

    def describe(self, repository, is_tree):
        files = [each for each in repository.rglob("*") if each.is_file()]
        sizes = {str(each.relative_to(repository)): each.stat().st_size for each in files}
        tree = [
            {"type": "file", "path": name, "size": size, "oid": COMMIT}
            for name, size in sizes.items()
        ]
        siblings = [{"rfilename": name} for name in sizes]
        info = {"id": f"me/{repository.name}", "sha": COMMIT, "siblings": siblings}
        self.reply(json.dumps(tree if is_tree else info).encode())

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        etag = hashlib.sha256(body).hexdigest()
        usual = {"Content-Length": len(body), "ETag": etag, "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def hub(folder):
    """Serve `folder/hub` as the Hub. It gives the variables for a client with its caches there."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.folder = folder / "hub"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_CACHE": str(folder / "cache"),
                "TORCH_HOME": str(folder / "cache"),
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
        finally:
            server.shutdown()


def downloaded_weights():
    files = Path(os.environ["HF_HUB_CACHE"]).rglob("*")
    return sorted(each.name for each in files if each.suffix in (".safetensors", ".bin", ".pth"))
