"""Reaching a zip member's bytes directly."""

import struct
import zipfile

LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def data_offset(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> int:
    file = archive.fp
    assert file is not None
    file.seek(info.header_offset)
    return file.seek(sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))), 1)
