#include "preprocess/draws.h"

#include <algorithm>

#include "common/random.h"

namespace pylatent {

void draw(const Augmentation& augmentation, uint64_t seed, uint64_t epoch, const int64_t* ids,
          int64_t count, int64_t* boxes, int64_t* shifts, uint8_t* flips) {
  const auto [height, width, size, probability, inside, padding] = augmentation;
  const int64_t half = size / 2, margin = inside ? half : 0, even = 1 - size % 2;

  for (int64_t n = 0; n < count; ++n) {
    const Draws draws(seed, epoch, ids[n]);
    const int64_t top = margin + draws.below(kBoxRow, height + even - 2 * margin) - half;
    const int64_t left = margin + draws.below(kBoxColumn, width + even - 2 * margin) - half;
    const bool applied = size > 0 && draws.below(kApply, uint64_t{1} << 32) < probability * 0x1p32;
    boxes[4 * n] = applied ? std::max<int64_t>(top, 0) : 0;
    boxes[4 * n + 1] = applied ? std::max<int64_t>(left, 0) : 0;
    boxes[4 * n + 2] = applied ? std::min(top + size, height) : 0;
    boxes[4 * n + 3] = applied ? std::min(left + size, width) : 0;
    shifts[2 * n] = draws.below(kShiftRow, 2 * padding + 1) - padding;
    shifts[2 * n + 1] = draws.below(kShiftColumn, 2 * padding + 1) - padding;
    flips[n] = static_cast<uint8_t>(draws.below(kFlip, 2));
  }
}

}  // namespace pylatent
