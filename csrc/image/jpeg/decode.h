// Reading, decoding and fitting a batch of JPEGs on several cores.
#pragma once

#include <string_view>

#include "image/batch.h"
#include "image/jpeg/status.h"
#include "io/file.h"

namespace pylatent::image {

// An image file's bytes, or its path with a NUL after it.
struct Item {
  std::string_view text;
  bool is_path;
};

// What was found out about each item.
struct Results {
  Status* statuses;
  int64_t*
      shapes;  // its fitted H and W and then its upright ones, if it is a JPEG that can be fitted
  io::Version* versions;  // if it is a path, and was read
};

// Decodes the items from `first` on, and returns how far it came. It stops early after a fraction
// of a second, so that the caller can attend to Ctrl-C. An image of another shape than the batch's
// is left for Pillow.
int64_t decode_images(const Item* items, int64_t first, bool upright, const Batch& batch,
                      const Results& results);

}  // namespace pylatent::image
