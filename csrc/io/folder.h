// Listing a folder, and putting its names in order. In a list of names, each ends in a zero byte.
#pragma once

#include <string>
#include <string_view>

namespace pylatent::io {

struct FolderNames {
  std::string all;
  std::string unusual;  // of folders, links and whatever else is not a regular file
};

// Throws std::system_error.
FolderNames list_folder(const char* path);

// Returns UTF-8 names in the order of `natural_order` in pylatent/common/rows.py.
std::string naturally_sorted(std::string_view names);

}  // namespace pylatent::io
