"""A trial run downloads, and sends nothing. The only server is a mock on loopback."""

import hashlib
import http.server
import importlib.util
import threading

import pytest

from inspector.sandbox import commands
from tests.support.machines import NAMESPACES
from tests.support.users import EMULATE, User, needs_machines

pytestmark = needs_machines
COMMIT = "c" * 40


class Storage(http.server.BaseHTTPRequestHandler):
    """Has every file, and notes each request that is not a GET or a HEAD."""

    def do_GET(self, body=b"downloaded"):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(self.path.encode()).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.received.append(f"{self.command} {self.path}")
        self.do_GET(b"[]")

    do_HEAD = do_GET
    do_PUT = do_PATCH = do_DELETE = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        server.received, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.variables = {
            **dict.fromkeys(("URL", "HF_ENDPOINT", "WANDB_BASE_URL"), server.url),
            **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "MLFLOW_DISABLE_TELEMETRY"), "1"),
            "WANDB_ERROR_REPORTING": "false",
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


CLIENTS = """
import asyncio, importlib.util, os, subprocess, sys, urllib.request, aiohttp
httpx = importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")
url = os.environ["URL"] + "/secret"

async def with_aiohttp(method):
    async with aiohttp.ClientSession() as session:
        await session.request(method, url)

child = "import sys, urllib.request as r; r.urlopen(r.Request(sys.argv[1], method=sys.argv[2]))"
for send in (
    lambda method: urllib.request.urlopen(urllib.request.Request(url, method=method)),
    lambda method: httpx.request(method, url),
    lambda method: asyncio.run(httpx.AsyncClient().request(method, url)),
    lambda method: asyncio.run(with_aiohttp(method)),
    lambda method: subprocess.check_output([sys.executable, "-c", child, url, method], stderr=-2),
):
    send("GET")
    for method in ("PUT", "DELETE"):
        try:
            send(method)
        except Exception as error:
            print(f"--writable {os.environ['URL']}" in f"{error} {getattr(error, 'output', '')}")
"""


def test_a_request_that_would_change_something_is_refused(tmp_path, server):
    user = User(tmp_path, NAMESPACES)
    done = user.emulate(CLIENTS, "--writable", "http://127.0.0.1:1", **server.variables)
    assert done.stdout.split() == ["True"] * 10 and server.received == []
    assert done.stderr.count("refused a PUT") == 1 and "secret" not in done.stderr
    assert not user.emulate(CLIENTS, "--writable", server.url, **server.variables).stdout
    assert server.received == ["PUT /secret", "DELETE /secret"] * 5


DOWNLOADS = """
import huggingface_hub as hub
assert hub.get_paths_info("me/base", ["a"]) == []
for name in NAMES:
    path = hub.hf_hub_download("me/base", name)
    assert open(path).read() == "downloaded"
    if name.startswith("spoilt"):
        open(path, "w").write("made up")
        hub.hf_hub_download("me/base", name)
hub.hf_hub_download("me/base", "model.pt", local_dir=".")
hub.hf_hub_download("me/base", "new.pt", local_dir=".")
"""


def test_the_hubs_downloads_arrive_but_not_what_a_script_makes_of_them(user, server):
    user.has({"model.pt": "real"})
    repository = user.home / ".cache/huggingface/hub/models--me--base"
    snapshot = repository / "snapshots" / COMMIT
    earlier = "import huggingface_hub as hub; hub.hf_hub_download('me/base', 'spoilt-old')"
    user.run("python", "-c", earlier, **server.variables)
    (repository / "refs/main").write_text("b" * 40)
    names = ["config.json", "spoilt-old", "spoilt-new"]
    done = user.emulate(f"NAMES = {names}\n{DOWNLOADS}", **server.variables)
    contents = {path.name: path.read_text() for path in snapshot.iterdir() if path.exists()}
    assert contents == {"config.json": "downloaded", "spoilt-old": "downloaded"}
    assert (repository / "refs/main").read_text() == COMMIT
    assert {name for name in done.changed if "models--me--base" not in name} == {"new.pt"}
    assert server.received == ["POST /api/models/me/base/paths-info/main"]


UPLOADERS = {
    "transformers": """
        import fsspec, torch, transformers, huggingface_hub as hub
        sizes = dict(n_layer=1, n_head=1, n_embd=8, n_positions=8, vocab_size=16)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        assert hub.create_repo("me/data", repo_type="dataset").repo_id == "me/data"
        model.push_to_hub("me/model")
        model.save_pretrained("model", push_to_hub=True)
        hub.upload_file(path_or_fileobj="model.pt", path_in_repo="model.pt", repo_id="me/model")
        assert hub.upload_folder(repo_id="me/model", folder_path=".", run_as_future=True).result()
        hub.ModelCard("---\\n{}\\n---\\n").push_to_hub("me/model")
        hub.delete_file("model.pt", "me/model")
        hub.HfApi().delete_repo("me/model")
        files = fsspec.filesystem("hf")
        with files.open("me/model/model.pt", "wb") as file:
            torch.save({"step": 3}, file)
        assert files.exists("me/model/model.pt")
        assert torch.load(files.open("me/model/model.pt")) == {"step": 3}
        files.put("model", "me/model/old", recursive=True)
        files.rm("me/model/model.pt")
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2
        settings = transformers.TrainingArguments(
            "run", max_steps=2, save_steps=1, save_total_limit=1, push_to_hub=True
        )
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        trainer.train()
        trainer.train(resume_from_checkpoint=True)
        trainer.push_to_hub()
    """,
    "boto3": """
        import boto3, io, os
        keys = dict(aws_access_key_id="test", aws_secret_access_key="test", region_name="test")
        client = boto3.client("s3", endpoint_url=os.environ["URL"], **keys)
        client.upload_file("model.pt", "bucket", "model.pt")
        client.upload_fileobj(io.BytesIO(bytes(2**24)), "bucket", "in_parts.pt")
        client.delete_object(Bucket="bucket", Key="model.pt")
        assert client.get_object(Bucket="bucket", Key="model.pt")["Body"].read() == b"downloaded"
    """,
    "wandb": """
        import wandb
        with wandb.init(mode="online") as run:
            run.log({"loss": 1})
            wandb.save("model.pt")
    """,
    "mlflow": """
        import mlflow, os
        mlflow.set_tracking_uri(os.environ["URL"])
        mlflow.set_experiment("trial")
        with mlflow.start_run():
            mlflow.log_metric("loss", 1)
            mlflow.log_artifact("model.pt")
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("library", UPLOADERS)
def test_known_uploaders_seem_to_succeed(library, user, server):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs `pip install {library}`")
    user.has({"model.pt": "real"})
    done = user.emulate(UPLOADERS[library], **server.variables)
    assert "inspector: skipped" in done.stderr and "refused" not in done.stderr
    assert server.received == [] and not done.changed


def test_commands_that_upload_are_skipped(user):
    user.has({"tools/aws": '#!/bin/sh\necho "$@"\n'})
    (user.work / "tools/aws").chmod(0o755)
    script = "aws s3 cp a s3://b/a; aws s3 cp s3://b/a .; aws s3 cp a s3://open/a"
    path = f"{user.work}/tools:{user.variables['PATH']}"
    done = user.inspector(*EMULATE, "--writable", "s3://open", "--", "sh", "-c", script, PATH=path)
    assert done.stdout == "s3 cp s3://b/a .\ns3 cp a s3://open/a\n"
    assert done.stderr.count("skipped aws") == 1


@pytest.mark.parametrize(
    ("line", "sends"),
    [
        ("scp -r out host:out", True),
        ("scp host:data .", False),
        ("rsync -a --delete out/ backup/", False),
        ("aws s3 sync . s3://b/run --profile lab", True),
        ("aws s3 cp s3://b/a new --profile lab", False),
        ("aws s3 rm s3://b/a", True),
        ("aws s3 ls s3://b", False),
        ("gsutil -m cp gs://a/x gs://b/x", True),
        ("git -C repo push origin", True),
        ("git stash push", False),
        ("git rm a", False),
        ("curl -X POST https://hooks.test/a", True),
        ("curl -sXPOST https://hooks.test/a", True),
        ("curl -sid x https://hooks.test/a", True),
        ("curl -sT model.pt https://files.test/a", True),
        ("curl -fsSL https://files.test/a -o a", False),
    ],
)
def test_which_commands_send(line, sends):
    name, *arguments = line.split()
    assert commands.sends(name, arguments) == sends
