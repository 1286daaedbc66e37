#include "io/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <system_error>
#include <vector>

namespace pylatent::io {
namespace {

bool is_regular(DIR* folder, const dirent& entry) {
  if (entry.d_type != DT_UNKNOWN) return entry.d_type == DT_REG;
  struct stat status;  // some network file systems give no types
  return !fstatat(dirfd(folder), entry.d_name, &status, AT_SYMLINK_NOFOLLOW) &&
         S_ISREG(status.st_mode);
}

bool is_digit(char code) { return code >= '0' && code <= '9'; }

// Each number loses its leading zeros, and follows the byte 1 and its length.
void append_key(std::string_view name, std::string& keys) {
  for (auto at = name.begin(); at != name.end();) {
    const auto number = std::find_if(at, name.end(), is_digit);
    keys.append(at, number);
    at = std::find_if_not(number, name.end(), is_digit);
    if (number == at) break;
    const auto first = std::find_if(number, at - 1, [](char code) { return code != '0'; });
    keys.append({'\1', char(std::min<long>(at - first, 255))}).append(first, at);
  }
}

}  // namespace

FolderNames list_folder(const char* path) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path), closedir);
  if (!folder) throw std::system_error(errno, std::generic_category());
  FolderNames names;
  while (const dirent* entry = (errno = 0, readdir(folder.get()))) {
    const std::string_view name = entry->d_name;
    if (name == "." || name == "..") continue;
    names.all.append(name).push_back('\0');
    if (!is_regular(folder.get(), *entry)) names.unusual.append(name).push_back('\0');
  }
  if (errno) throw std::system_error(errno, std::generic_category());
  return names;
}

std::string naturally_sorted(std::string_view names) {
  // A record is a key, a zero byte and the name, which settles ties, as between 01 and 1.
  std::string records;
  std::vector<std::pair<size_t, size_t>> spans;
  for (size_t at = 0, end; (end = names.find('\0', at)) != names.npos; at = end + 1) {
    const size_t start = records.size();
    append_key(names.substr(at, end - at), records);
    records.append(1, '\0').append(names.substr(at, end - at));
    spans.emplace_back(start, records.size() - start);
  }
  const auto record = [&](auto span) {
    return std::string_view(records).substr(span.first, span.second);
  };
  std::sort(spans.begin(), spans.end(), [&](auto a, auto b) { return record(a) < record(b); });
  std::string sorted;
  sorted.reserve(names.size());
  for (const auto& span : spans)
    sorted.append(record(span).substr(record(span).find('\0') + 1)).push_back('\0');
  return sorted;
}

}  // namespace pylatent::io
