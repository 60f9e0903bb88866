"""The tuned baseline's ways to put a frame's (ticks, channels) float32 values into bytes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import zstandard
from pcodec import ChunkConfig, DeltaSpec, wrapped

_ZSTD = zstandard.FORMAT_ZSTD1_MAGICLESS
_SQUEEZE = zstandard.ZstdCompressor(
    compression_params=zstandard.ZstdCompressionParameters.from_level(
        19, source_size=1024, format=_ZSTD
    )
)
_SWELL = zstandard.ZstdDecompressor(format=_ZSTD)
# The wrapped format leaves out the file header, which both ends already know.
_PCO_WRITER = wrapped.FileCompressor()
_PCO_READER, _ = wrapped.FileDecompressor.new(_PCO_WRITER.write_header())
_PCO_CONFIGS = [
    ChunkConfig(compression_level=12, delta_spec=it)
    for it in (DeltaSpec.no_op(), DeltaSpec.try_consecutive(1))
]

squeeze = _SQUEEZE.compress


class Codec(NamedTuple):
    encode: Callable[[np.ndarray], bytes]
    decode: Callable[[Sequence[bytes], int, int], np.ndarray]
    """Turns the bodies of frames of so many ticks and channels into (frames, ticks, channels)."""


def _from_plain(bodies: Sequence[bytes], ticks: int, width: int) -> np.ndarray:
    return np.frombuffer(b"".join(bodies), "<f4").reshape(-1, ticks, width)


def _to_zstd(values: np.ndarray) -> bytes:
    """Like bytes of each channel's floats go together, which saves a further eighth."""
    return squeeze(values.T.copy().view(np.uint8).reshape(-1, 4).T.tobytes())


def _from_zstd(bodies: Sequence[bytes], ticks: int, width: int) -> np.ndarray:
    planes = np.frombuffer(b"".join(map(_SWELL.decompress, bodies)), np.uint8)
    return planes.reshape(-1, 4, width, ticks).transpose(0, 3, 2, 1).copy().view("<f4")[..., 0]


def _to_pcodec(values: np.ndarray) -> bytes:
    chunks = [_PCO_WRITER.chunk_compressor(values.T.ravel(), it) for it in _PCO_CONFIGS]
    return min((it.write_meta() + it.write_page(0) for it in chunks), key=len)


def _from_pcodec(bodies: Sequence[bytes], ticks: int, width: int) -> np.ndarray:
    values = np.empty((len(bodies), width * ticks), np.float32)
    for body, row in zip(bodies, values, strict=True):
        chunk, at = _PCO_READER.chunk_decompressor(body, "f32")
        chunk.read_page_into(body[at:], len(row), row)
    return values.reshape(-1, width, ticks).transpose(0, 2, 1)


CODECS = {
    "none": Codec(np.ndarray.tobytes, _from_plain),
    "zstd": Codec(_to_zstd, _from_zstd),
    "pcodec": Codec(_to_pcodec, _from_pcodec),
}
