#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace pylatent::image {

// The orientation, from 1 to 8, that a JPEG's APP1 segments give. There is none if they are so
// unusual that only Pillow can say how Pillow reads them.
std::optional<int> find_orientation(const std::vector<std::string_view>& segments);

}  // namespace pylatent::image
