// Listing the regular files of a tar. Whatever is unusual is left to Python's tarfile.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace pylatent::io {

// The most that is read at one offset: an extended header, its data, a header and a first block.
constexpr int64_t kTarWindow = 2048;

struct TarFiles {
  std::string names;               // each one ends in a zero byte
  std::vector<int64_t> extents;    // an offset and a size for each
  std::vector<std::string> heads;  // the first bytes of each
  int64_t end;                     // the offset of the first header that is not listed
};

struct TarLimits {
  int64_t files, head_bytes;
  std::vector<std::string> stop_suffixes;  // in lower case
  bool is_utf8;  // whether names will be decoded as UTF-8, which a pax path always is
};

// Reads up to kTarWindow bytes at an offset, and returns their number. Offsets only increase.
using ReadWindow = std::function<int64_t(int64_t offset, uint8_t* to)>;

// Lists the files from `offset` on, up to one that is unusual, damaged or has a stop suffix.
TarFiles list_tar_files(const ReadWindow& read, int64_t offset, const TarLimits& limits);

}  // namespace pylatent::io
