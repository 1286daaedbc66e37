#include "io/tar.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string_view>

namespace pylatent::io {
namespace {

using Text = std::string_view;
constexpr size_t kBlock = 512;

struct Header {
  char type;
  int64_t size;
  std::string name;
};

Text before_zero(Text text) { return text.substr(0, text.find('\0')); }

// Digits in `base`, and nothing else. Returns -1 otherwise.
int64_t number_in(Text digits, int base) {
  int64_t value = digits.empty() || digits.size() > 12 ? -1 : 0;
  for (size_t at = 0; at < digits.size() && value >= 0; ++at)
    value = digits[at] >= '0' && digits[at] < '0' + base ? value * base + digits[at] - '0' : -1;
  return value;
}

int64_t octal_field(Text field) {
  field = before_zero(field);
  return number_in(field.substr(0, field.find_last_not_of(' ') + 1), 8);
}

int64_t sum_of(Text bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), 0,
                         [](int sum, char byte) { return sum + uint8_t(byte); });
}

std::optional<Header> header_of(Text block) {
  if (block.size() < kBlock) return {};
  const Text checksum = block.substr(148, 8);
  if (octal_field(checksum) != sum_of(block.substr(0, kBlock)) - sum_of(checksum) + 8 * ' ')
    return {};
  Header header{block[156], octal_field(block.substr(124, 12)),
                std::string(before_zero(block.substr(0, 100)))};
  // GNU tar keeps times where the others keep the start of a long name.
  const Text prefix = before_zero(block.substr(345, 155));
  if (!prefix.empty() && block.substr(257, 8) != Text("ustar  \0", 8))
    header.name = std::string(prefix) + "/" + header.name;
  if (header.size < 0) return {};
  return header;
}

// Reads records such as "22 mtime=1700000000.5\n". Any but times and a path are unusual.
bool read_pax(Text records, bool is_utf8, std::string& name) {
  while (!records.empty()) {
    const size_t space = records.find(' '), equals = records.find('=');
    const int64_t length = number_in(records.substr(0, space), 10);
    if (length < 1 || size_t(length) > records.size() || equals >= size_t(length) ||
        equals < space || records[length - 1] != '\n')
      return false;
    const Text key = records.substr(space + 1, equals - space - 1);
    const Text value = records.substr(equals + 1, length - equals - 2);
    if (key == "path") {
      if (std::any_of(value.begin(), value.end(),
                      [=](uint8_t c) { return !c || (c > 127 && !is_utf8); }))
        return false;
      name = value;
    } else if (key != "mtime" && key != "atime" && key != "ctime") {
      return false;
    }
    records.remove_prefix(length);
  }
  return true;
}

// Returns the regular file that `window` starts with, and removes its headers from `window`.
std::optional<Header> take_file(Text& window, bool is_utf8) {
  auto header = header_of(window);
  if (header && (header->type == 'x' || header->type == 'L')) {  // pax, or GNU's long name
    const Header extended = *header;
    if (extended.size < 1 || size_t(extended.size) > kBlock || window.size() < 3 * kBlock)
      return {};
    const Text data = window.substr(kBlock, extended.size);
    window.remove_prefix(2 * kBlock);
    if (!(header = header_of(window))) return {};
    if (extended.type == 'L') {
      header->name = before_zero(data);
    } else if (!read_pax(data, is_utf8, header->name)) {
      return {};
    }
  }
  if (!header || header->type != '0' || header->name.empty()) return {};
  window.remove_prefix(kBlock);
  return header;
}

bool has_suffix(Text name, Text suffix) {
  return name.size() >= suffix.size() &&
         std::equal(suffix.rbegin(), suffix.rend(), name.rbegin(), [](char lower, char c) {
           return lower == (c >= 'A' && c <= 'Z' ? c + 'a' - 'A' : c);
         });
}

}  // namespace

TarFiles list_tar_files(const ReadWindow& read, int64_t offset, const TarLimits& limits) {
  TarFiles files{{}, {}, {}, offset};
  uint8_t bytes[kTarWindow];
  const char* const text = reinterpret_cast<const char*>(bytes);
  while (int64_t(files.heads.size()) < limits.files) {
    Text window(text, read(files.end, bytes));
    const auto file = take_file(window, limits.is_utf8);
    if (!file || std::any_of(limits.stop_suffixes.begin(), limits.stop_suffixes.end(),
                             [&](Text suffix) { return has_suffix(file->name, suffix); }))
      break;
    const int64_t start = files.end + (window.data() - text);
    (files.names += file->name) += '\0';
    files.extents.insert(files.extents.end(), {start, file->size});
    files.heads.emplace_back(window.substr(0, std::min(file->size, limits.head_bytes)));
    files.end = start + (file->size + kBlock - 1) / kBlock * kBlock;
  }
  return files;
}

}  // namespace pylatent::io
