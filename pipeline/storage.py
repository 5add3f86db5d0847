"""Files by URI: a local path, s3:// or gs://."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import xxhash
from pyarrow import fs
from pydantic import BaseModel, ConfigDict, ValidationError

from clickrank.pipeline.errors import UserError

COPY_BYTES = 16 << 20


class Entry(NamedTuple):
    uri: str
    size: int
    modified_ns: int


class Stored(BaseModel):
    """A JSON document in the store. `format` rises with any change that needs a migration."""

    model_config = ConfigDict(ser_json_inf_nan="strings")
    format: int = 1


Document = TypeVar("Document", bound=Stored)


def is_remote(uri: str) -> bool:
    return "://" in uri


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def name_of(uri: str) -> str:
    return uri.rsplit("/", 1)[-1]


def digest(*values: Any) -> str:
    """A short name for JSON-like values."""
    text = json.dumps(values, sort_keys=True, default=lambda value: value.model_dump(mode="json"))
    return xxhash.xxh3_64_hexdigest(text.encode())


@cache
def _s3(bucket: str) -> fs.S3FileSystem:
    endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    if endpoint or os.getenv("AWS_ACCESS_KEY_ID"):
        # Only an instance role needs the metadata address, but the SDK asks it regardless.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    system = fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        connect_timeout=5,
        request_timeout=60,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=5),
    )
    # Some servers would create a misspelt bucket at the first write.
    absent = False
    with suppress(OSError):  # a role may be barred from asking
        absent = system.get_file_info(bucket).type == fs.FileType.NotFound
    if absent:
        raise FileNotFoundError(bucket)
    return system


@cache
def _gcs() -> fs.GcsFileSystem:
    scheme, _, host = os.getenv("STORAGE_EMULATOR_HOST", "").rpartition("://")
    emulator = {"anonymous": True, "scheme": scheme or "http", "endpoint_override": host}
    return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=30), **(emulator if host else {}))


def locate(uri: str) -> tuple[fs.FileSystem, str]:
    if not is_remote(uri):
        return fs.LocalFileSystem(), uri
    scheme, path = uri.split("://", 1)
    return (_s3(path.split("/")[0]) if scheme == "s3" else _gcs()), path.rstrip("/")


@contextmanager
def reporting(action: str, uri: str) -> Iterator[None]:
    """Turns an I/O error into a message that names the file."""
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"Cannot {action} {uri}: no such file, folder or bucket.") from error
    except OSError as error:
        hint = " Check the bucket, the endpoint and the credentials." if is_remote(uri) else ""
        reason = os.strerror(error.errno) if error.errno else str(error).rstrip(".")
        raise UserError(f"Cannot {action} {uri}: {reason}.{hint}") from error


def find(uri: str) -> Entry | None:
    """The file at `uri`; None for a folder or nothing."""
    with reporting("read", uri):
        system, path = locate(uri)
        info = system.get_file_info(path)
    return Entry(uri, info.size, info.mtime_ns) if info.is_file else None


def _listing(folder: str, recursive: bool) -> list[fs.FileInfo]:
    with reporting("list", folder):
        system, path = locate(folder)
        if not is_remote(folder) and not os.path.isdir(path):
            return []
        return system.get_file_info(fs.FileSelector(path, True, recursive))


def list_names(folder: str) -> list[str]:
    """Of the files and folders directly in it."""
    return [info.base_name for info in _listing(folder, recursive=False)]


def list_files(folder: str, recursive: bool = True) -> list[Entry]:
    scheme = folder[: folder.index("://") + 3] if is_remote(folder) else ""
    found = (info for info in _listing(folder, recursive) if info.is_file)
    return [Entry(scheme + info.path, info.size, info.mtime_ns) for info in found]


def open_file(uri: str) -> pa.NativeFile:
    """A seekable file. Call it, and read, under `reporting`."""
    system, path = locate(uri)
    return system.open_input_file(path)


def read(uri: str, offset: int = 0, size: int | None = None) -> pa.Buffer:
    with reporting("read", uri), open_file(uri) as file:
        file.seek(min(offset, file.size()))
        return file.read_buffer(size)


def write(uri: str, chunks: Iterable[Any]) -> None:
    """Writes buffers as one file, which readers see whole or not at all."""
    with reporting("write", uri):
        if is_remote(uri):
            _upload(uri, chunks)
            return
        path = Path(uri)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _upload(uri: str, chunks: Iterable[Any]) -> None:
    system, path = locate(uri)
    stream = system.open_output_stream(path, compression=None)
    try:
        for chunk in chunks:
            stream.write(chunk)
    except BaseException:
        # Arrow cannot abandon an upload: closing the stream commits what it has.
        with suppress(OSError):
            stream.close()
            system.delete_file(path)
        raise
    stream.close()


def stream(uri: str) -> Iterator[pa.Buffer]:
    with reporting("read", uri), open_file(uri) as file:
        while (chunk := file.read_buffer(COPY_BYTES)).size:
            yield chunk


def delete(uri: str) -> None:
    with reporting("delete", uri), suppress(FileNotFoundError):
        system, path = locate(uri)
        system.delete_file(path)


def delete_folder(uri: str) -> None:
    with reporting("delete", uri), suppress(FileNotFoundError):
        if is_remote(uri):
            system, path = locate(uri)
            system.delete_dir(path)
        else:
            shutil.rmtree(uri)


def save(uri: str, document: BaseModel) -> None:
    write(uri, [document.model_dump_json().encode()])


def load(uri: str, kind: type[Document]) -> Document | None:
    """The document at `uri`, or None if there is none."""
    if find(uri) is None:
        return None
    try:
        content = json.loads(read(uri).to_pybytes())
        if content["format"] > kind.model_fields["format"].default:
            raise UserError(f"{uri} was written by a newer clickrank. Upgrade to read it.")
        return kind.model_validate(content)
    except (ValueError, ValidationError, KeyError, TypeError) as error:
        raise Damaged(f"{uri} is damaged: it is not the JSON that clickrank wrote.") from error


class Damaged(UserError):
    """A stored file is not what was written."""
