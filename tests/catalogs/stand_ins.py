"""What no server at hand does, played in front of those that there are."""

import json
import uuid
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

from tests.safety.proxy import proxy, refusal

KEYS = {"key": "own", "secret": "own-secret"}


class Bucket:
    """Moto's S3, which takes any key, with the ways of a table bucket or a directory bucket."""

    def __init__(self):
        self.tokens, self.kind, self.takes_own_keys = set(), "plain", True

    def vend(self):
        self.tokens.add(token := uuid.uuid4().hex)
        return token

    @contextmanager
    def served(self, endpoint):
        with proxy({**KEYS, "endpoint_url": endpoint}, self._answer, admit=self._admit) as (
            options,
            requests,
        ):
            self.options, self.requests = options, requests
            yield self

    def _admit(self, headers):
        if token := headers.get("X-Amz-Security-Token"):
            return None if token in self.tokens else refusal(400, "ExpiredToken")
        return None if self.takes_own_keys else refusal(403, "AccessDenied")

    def _answer(self, method, path, forward):
        query = parse_qs(urlsplit(path).query, keep_blank_values=True)
        if "session" in query:
            keys = {
                "AccessKeyId": "a",
                "SecretAccessKey": "b",
                "SessionToken": "c",
                "Expiration": "2100-01-01T00:00:00Z",
            }
            told = "".join(f"<{name}>{each}</{name}>" for name, each in keys.items())
            return (
                200,
                {},
                f"<CreateSessionResult><Credentials>{told}</Credentials></CreateSessionResult>".encode(),
            )
        if self.kind == "table" and (method == "DELETE" or query.keys() & {"list-type", "delete"}):
            return refusal(405, "MethodNotAllowed")
        if self.kind == "directory" and "list-type" in query:
            if "start-after" in query or not f"/{query.get('prefix', [''])[0]}".endswith("/"):
                return refusal(501, "NotImplemented")
            status, headers, body = forward()
            start, *files = body.replace(b"</Contents>", b"</Contents><Contents>").split(b"<Contents>")
            backwards = [b"<Contents>" + each for each in files if each.endswith(b"</Contents>")][::-1]
            rest = [each for each in files if not each.endswith(b"</Contents>")]
            return status, headers, b"".join([start, *backwards, *rest])
        return forward()


class VendingCatalog:
    """In front of a REST catalog. It adds credentials to each table, and can refuse commits."""

    def __init__(self, bucket):
        self.bucket, self.gives_keys, self.takes_statistics, self.refusals = bucket, True, True, []

    @contextmanager
    def served(self, endpoint):
        with proxy({"endpoint_url": endpoint}, self._answer) as (options, _):
            self.settings = {"type": "rest", "uri": options["endpoint_url"]}
            yield self

    def _answer(self, method, path, forward):
        if not self.takes_statistics and b"set-statistics" in (forward.body or b""):
            self.refusals.insert(0, 400)
        if method == "POST" and "/tables/" in path and self.refusals:
            if (code := self.refusals.pop(0)) < 0:  # It lands all the same, as where a client has retried.
                code = -code
                forward()
            return (
                code,
                {},
                json.dumps({"error": {"message": "No.", "type": "Refused", "code": code}}).encode(),
            )
        status, headers, body = forward()
        if status != 200 or "metadata" not in (table := json.loads(body or "{}")):
            return status, headers, body
        config = {"s3.endpoint": self.bucket.options["endpoint_url"], "s3.region": "us-east-1"}
        if self.gives_keys:
            config |= {"s3.access-key-id": "vended", "s3.secret-access-key": "vended-secret"}
            config |= {"s3.session-token": self.bucket.vend()}
        return status, {}, json.dumps(table | {"config": config}).encode()


class UnityCatalog:
    """The calls that we make, answered as its API's description has them."""

    def __init__(self, bucket):
        self.bucket, self.tables, self.schemas, self.may_create = bucket, {}, set(), True

    @contextmanager
    def served(self):
        def admit(headers):
            return (
                None if headers["Authorization"] == "Bearer hunter2" else self._error(401, "UNAUTHENTICATED")
            )

        with proxy({}, self._answer, admit=admit) as (options, _):
            self.settings = {
                "type": "unity",
                "uri": options["endpoint_url"],
                "token": "hunter2",
                "warehouse": "main",
            }
            yield self

    def _answer(self, method, path, forward):
        kind, _, name = unquote(urlsplit(path).path).removeprefix("/api/2.1/unity-catalog/").partition("/")
        asked = json.loads(forward.body or "{}")
        if kind.startswith("temporary-"):
            keys = {
                "access_key_id": "vended",
                "secret_access_key": "secret",
                "session_token": self.bucket.vend(),
            }
            return self._reply({"aws_temp_credentials": keys})
        if method == "GET":
            found = (
                self.tables.get(name) if kind == "tables" else name in self.schemas and {"full_name": name}
            )
            return self._reply(found) if found else self._error(404, "NOT_FOUND")
        if not self.may_create:
            return self._error(403, "PERMISSION_DENIED")
        if kind == "schemas":
            self.schemas.add(f"{asked['catalog_name']}.{asked['name']}")
            return self._reply(asked)
        if (schema := f"{asked['catalog_name']}.{asked['schema_name']}") not in self.schemas:
            return self._error(404, "NOT_FOUND")
        table = asked | {"table_id": str(uuid.uuid4())}
        is_new = self.tables.setdefault(f"{schema}.{asked['name']}", table) is table
        return self._reply(table) if is_new else self._error(400, "TABLE_ALREADY_EXISTS")

    def _reply(self, value, status=200):
        return status, {"Content-Type": "application/json"}, json.dumps(value).encode()

    def _error(self, status, code):
        return self._reply({"error_code": code, "message": "No."}, status)
