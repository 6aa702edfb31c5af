"""An HTTP service that takes a picture of up to 32 MiB, and returns its embeddings.

    python examples/http_service.py random:qwen3-vl-2b
    curl --data-binary @cat.jpg http://127.0.0.1:8000/embed --output cat.safetensors

The reply is an output file, which `load_output` or any safetensors reader opens.
"""

import argparse
import asyncio
import io
import queue
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response

from mm_encoder_graphs import EncoderOutput, VisionEncoder, save_output

MAX_BODY_BYTES = 32 * 2**20
TOO_LARGE = f"the body is over the limit of {MAX_BODY_BYTES:,} bytes"


async def read_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, TOO_LARGE)
    body = bytearray()
    async for chunk in request.stream():  # a chunked upload states no length
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE)
    return bytes(body)


def serialize(out: EncoderOutput) -> bytes:
    reply = io.BytesIO()
    save_output(reply, out, {"model": ""})  # the checkpoint's path is no business of the client's
    return reply.getvalue()


def create_app(encoder: VisionEncoder) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        encoder.close()  # here, since `uvicorn.run` does not return after SIGTERM

    app = FastAPI(lifespan=lifespan)

    @app.post("/embed")
    async def embed(request: Request) -> Response:
        body = await read_body(request)
        try:
            # The encoder's threads decode the bytes, and requests that wait together share replays.
            out = await asyncio.wrap_future(encoder.submit([body]))
        except queue.Full as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        reply = await asyncio.to_thread(serialize, out)
        return Response(reply, media_type="application/octet-stream")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve embeddings at POST /embed.")
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    app = create_app(VisionEncoder.from_pretrained(args.model))
    uvicorn.run(app, host=args.host, port=args.port)
