#include "image/jpeg/exif.h"

#include <cstdint>

namespace pylatent::image {
namespace {

using namespace std::string_view_literals;

constexpr auto kExif = "Exif\0\0"sv;
constexpr int kAbsent = 0;
constexpr uint64_t kOrientationTag = 0x112, kShort = 3, kEntryBytes = 12;
constexpr uint64_t kTypeBytes[] = {0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8};

// Reads the first directory of a TIFF structure, as far as the orientation.
std::optional<int> orientation_in(std::string_view tiff) {
  const bool is_little_endian = tiff.substr(0, 4) == "II*\0"sv;
  if (tiff.size() < 8 || !(is_little_endian || tiff.substr(0, 4) == "MM\0*"sv)) return {};
  const auto number = [&](uint64_t at, int bytes) {
    uint64_t value = 0;
    for (int n = 0; n < bytes; ++n)
      value = value << 8 | uint8_t(tiff[at + (is_little_endian ? bytes - 1 - n : n)]);
    return value;
  };
  const uint64_t first = number(4, 4) + 2;
  if (first > tiff.size()) return {};
  const uint64_t stop = first + number(first - 2, 2) * kEntryBytes;
  if (stop > tiff.size()) return {};
  int found = kAbsent;
  bool is_regular = true;  // Pillow stops at an entry whose data is missing
  for (uint64_t at = first; at < stop; at += kEntryBytes) {
    const uint64_t type = number(at + 2, 2), count = number(at + 4, 4);
    if (number(at, 2) == kOrientationTag) {
      if (found || !is_regular || type != kShort || count != 1) return {};
      const uint64_t value = number(at + 8, 2);
      found = value >= 1 && value <= 8 ? value : 1;
    }
    const uint64_t bytes = type < std::size(kTypeBytes) ? count * kTypeBytes[type] : tiff.size();
    is_regular &= bytes <= 4 || number(at + 8, 4) + bytes <= tiff.size();
  }
  return found;
}

}  // namespace

std::optional<int> find_orientation(const std::vector<std::string_view>& segments) {
  std::optional<int> found;
  bool xmp_may_turn = false;
  for (const std::string_view segment : segments) {
    if (segment.substr(0, kExif.size()) == kExif) {
      if (found || !(found = orientation_in(segment.substr(kExif.size())))) return {};
    } else if (const size_t at = segment.find("tiff:Orientation"); at != segment.npos) {
      const std::string_view value = segment.substr(at + 16, 3);
      xmp_may_turn |= value != "=\"1" && value != ">1<";
    }
  }
  if (found.value_or(kAbsent) != kAbsent) return found;
  return xmp_may_turn ? std::nullopt : std::optional(1);
}

}  // namespace pylatent::image
