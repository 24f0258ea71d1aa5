"""Tells what a file is when it is not what was asked for, and what to do about it."""

import re

JSON = "JSON text"
_CONVERT = "convert it to .tflite first"
_KINDS = (
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (rb"(/annex|[./]*\.git/annex)/objects/", "a git-annex pointer; fetch the real file with `git annex get`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)", "an HTML page; download the raw file instead"),
    (rb"\x08[\x02-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", f"an ONNX model; {_CONVERT}"),
    (rb"\x08\x01\x12|\x0a.{1,3}\x0a.{1,200}\x12(\x0bPlaceholder|\x05Const)", f"a TensorFlow graph; {_CONVERT}"),
    (rb"\x89HDF\r\n", f"an HDF5 file, such as a Keras model; {_CONVERT}"),
    (rb"GGUF", "a GGUF model, which is for llama.cpp"),
    (rb"....ET\d\d", f"an ExecuTorch program; {_CONVERT}"),
    (rb"....ORTM", f"an ONNX Runtime model; {_CONVERT}"),
    (rb"LITERTLM", "a LiteRT-LM bundle"),
    (rb"....\0\0\0\0\{\"", f"a safetensors file, which holds weights but no graph; {_CONVERT}"),
    (rb"\x80[\x02-\x05]", "a Python pickle, which nnkiln never opens"),
    (rb"\x93NUMPY", "a NumPy array"),
    (rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftyp(.{4}){0,8}avi[fs]", "an image"),
    (rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", "a HEIC picture; save it as JPEG, PNG or AVIF"),
    (rb"....ftypM4[AB]|\xff[\xf1\xf9]", "an AAC sound; save it as WAV, FLAC, OGG or MP3"),
    (rb"....(ftyp|moov\0)|\x1a\x45\xdf\xa3|RIFF....AVI ", "a video; save its frames as images, or its sound as WAV"),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar", "an archive; unpack it first"),
    (rb"\s*[\[{]\s*\"", JSON),
    (rb"\0+\Z", "nothing but zeros at the start, as an unfinished download can be"),
)
HEAD_BYTES = 512


def describe(head: bytes) -> str | None:
    """What a file that starts with `head` is, to follow "it is"."""
    if not head:
        return "empty"
    return next((kind for pattern, kind in _KINDS if re.match(pattern, head, re.DOTALL)), None)
