"""A client of the Open Inference Protocol over HTTP, which KServe, Triton and MLServer implement."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from pydantic import BaseModel, ValidationError

from brittle.core.errors import InputError
from brittle.models.adapters import infer_input_layout
from brittle.models.hubs import require_extra
from brittle.models.outputs import SCORE_NAMES
from brittle.models.remote.credentials import TOKEN_VARIABLE, format_redacted, read_authorization
from brittle.models.remote.retries import RetryingCaller

BINARY_EXTENSION, HEADER_LENGTH = "binary_tensor_data", "Inference-Header-Content-Length"
# Few, so that a mistyped port is reported within seconds.
MAX_METADATA_RETRIES = 3
_URL_PATTERN = re.compile(
    r"(?P<model>(?P<server>https?://[^/]+.*?/v2)/models/(?P<name>[^/]+)(/versions/[^/]+)?)(/infer)?/?", re.I
)
_FLOAT_TYPES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
_NUMBER_TYPES = _FLOAT_TYPES | {
    f"{prefix}INT{8 * size}": f"<{kind}{size}"
    for prefix, kind in (("", "i"), ("U", "u"))
    for size in (1, 2, 4, 8)
}


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    inputs: list[TensorMetadata] | None = None
    outputs: list[TensorMetadata] | None = None


class OpenInferenceEndpoint:
    """Reads the model's metadata from `url`. Calling it sends one inference request."""

    def __init__(self, url: str, build_caller: Callable[[str], RetryingCaller], concurrency: int) -> None:
        require_extra("requests", "serve")
        import requests

        match = _parse_url(url.strip())
        self._url, self.__name__ = match["model"], unquote(match["name"])
        self._session, caller = requests.Session(), build_caller(self._url)
        self._session.mount(self._url, requests.adapters.HTTPAdapter(pool_maxsize=concurrency))
        self._timeout = caller.timeout
        caller = replace(caller, retries=min(caller.retries, MAX_METADATA_RETRIES))
        if read_authorization():
            # As `auth`, because an entry in ~/.netrc would replace a plain header.
            self._session.auth = _add_authorization
        try:
            content = caller.call_service(lambda: self._send_request(self._url).content)
            metadata = ModelMetadata.model_validate_json(content)
        except ValidationError:
            raise InputError(
                f"{self._url} returned no Open Inference Protocol metadata: check the URL, or wrap the "
                "service in brittle.RemoteClassifier."
            ) from None
        self._input = self._select_input(metadata.inputs or [])
        self._output_name = self._select_output(metadata.outputs).name if metadata.outputs else None
        self.batch_size, *sizes = (size if size > 0 else None for size in self._input.shape)
        self._is_flat, self._channels_last, self.spec = infer_input_layout(sizes)
        try:
            extensions = caller.call_service(lambda: self._send_request(match["server"]).json()["extensions"])
        except InputError:
            # A gateway may route only the model's path. Every server accepts JSON.
            extensions = None
        self._is_binary = isinstance(extensions, list) and BINARY_EXTENSION in extensions

    def __call__(self, images: np.ndarray) -> np.ndarray:
        if self._input.datatype == "UINT8":
            images = (images.clip(0, 1) * 255).round()
        if self._is_flat:
            images = images.reshape(len(images), -1)
        elif self._channels_last:
            images = images.transpose(0, 2, 3, 1)
        images = images.astype(_NUMBER_TYPES[self._input.datatype], "C")
        tensor: dict[str, Any] = {**self._input.model_dump(), "shape": images.shape}
        request: dict[str, Any] = {"inputs": [tensor]}
        if self._output_name:
            request["outputs"] = [{"name": self._output_name}]
        if self._is_binary:
            tensor["parameters"] = {"binary_data_size": images.nbytes}
            request["parameters"] = {"binary_data_output": True}
            header = json.dumps(request).encode()
            body = header + images.tobytes()
            headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
        else:
            tensor["data"] = images.ravel().tolist()
            body = json.dumps(request, separators=(",", ":")).encode()
            headers = {"Content-Type": "application/json"}
        response = self._send_request(f"{self._url}/infer", body, headers)
        header_length = int(response.headers.get(HEADER_LENGTH, len(response.content)))
        return self._decode_output(response.content[:header_length], response.content[header_length:])

    def _send_request(
        self, url: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> Any:
        import requests

        # A redirect would send the token and the images to a host that the user did not name.
        response = self._session.request(
            "POST" if body else "GET",
            url,
            data=body,
            headers=headers,
            timeout=self._timeout,
            allow_redirects=False,
        )
        if response.is_redirect:
            raise InputError(
                f"{url} redirects to {format_redacted(response.headers['Location'])}, and redirects are not "
                "followed: pass the final URL."
            )
        if response.status_code != 200:
            raise requests.HTTPError(f"HTTP {response.status_code}: {response.text}", response=response)
        return response

    def _decode_output(self, header: bytes, binary: bytes) -> np.ndarray:
        outputs = json.loads(header)["outputs"]
        name = (
            self._output_name or self._select_output(list(map(TensorMetadata.model_validate, outputs))).name
        )
        sizes = [(output.get("parameters") or {}).get("binary_data_size") or 0 for output in outputs]
        index = [output["name"] for output in outputs].index(name)
        output, content = outputs[index], binary[sum(sizes[:index]) : sum(sizes[: index + 1])]
        if output["datatype"] == "BYTES":
            values = np.array(_split_strings(content) if content else output["data"], object)
        else:
            dtype = _NUMBER_TYPES[output["datatype"]]
            values = np.frombuffer(content, dtype) if content else np.array(output["data"], dtype)
        return values.reshape(output["shape"])

    def _select_input(self, inputs: list[TensorMetadata]) -> TensorMetadata:
        if (
            len(inputs) == 1
            and inputs[0].datatype in (*_FLOAT_TYPES, "UINT8")
            and len(inputs[0].shape) in (2, 4)
        ):
            return inputs[0]
        signature = ", ".join(f"{entry.name}: {entry.datatype} {entry.shape}" for entry in inputs)
        raise InputError(
            f"The metadata of {self._url} lists {format_redacted(signature or 'no input')}: declare one "
            "float or UINT8 input with a batch axis, or wrap the service in brittle.RemoteClassifier."
        )

    def _select_output(self, outputs: list[TensorMetadata]) -> TensorMetadata:
        """Return the scores or, if there are none, the labels."""
        candidates = [output for output in outputs if output.datatype in _FLOAT_TYPES] or outputs
        candidates = [output for output in candidates if output.name.lower() in SCORE_NAMES][:1] or candidates
        # The scores of the top k come with their indices, and must not be read as those of k classes.
        is_top_k = any(
            other.datatype not in _FLOAT_TYPES and other.shape == candidate.shape
            for candidate in candidates
            for other in outputs
            if other is not candidate
        )
        if len(candidates) != 1 or is_top_k:
            raise InputError(
                f"{self._url} has the outputs {format_redacted(', '.join(each.name for each in outputs))}, "
                "and no single one holds every class's score: wrap the service in brittle.RemoteClassifier."
            )
        return candidates[0]


def _parse_url(url: str) -> re.Match[str]:
    """No message quotes `url`, which may hold a credential."""
    if re.search("[@?#]", url):
        raise InputError(
            "The model's URL has a user name, a query or a fragment, which results would store: remove it, "
            f"and put any token in the environment variable {TOKEN_VARIABLE}."
        )
    match = _URL_PATTERN.fullmatch(url)
    try:
        if match and urlsplit(url).port != 0:
            return match
    except ValueError:
        pass
    raise InputError(
        "The model's URL must have the form http://HOST:PORT/v2/models/NAME. For another protocol, wrap the "
        "service in brittle.RemoteClassifier."
    )


def _add_authorization(request: Any) -> Any:
    request.headers["Authorization"] = read_authorization()
    return request


def _split_strings(content: bytes) -> list[bytes]:
    """Decode a binary BYTES tensor, in which a 4-byte length precedes each element."""
    strings, offset = [], 0
    while offset < len(content):
        start = offset + 4
        offset = start + int.from_bytes(content[offset:start], "little")
        strings.append(content[start:offset])
    return strings
