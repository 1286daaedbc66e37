// Augmentation draws: a pure function of (seed, epoch, sample id).
#pragma once

#include <cstdint>

namespace pylatent {

struct Augmentation {
  int64_t height, width;
  int64_t cutout;
  double cutout_probability;
  bool cutout_inside;
  int64_t crop_padding;
};

// Fills boxes (count, 4), shifts (count, 2) and flips (count).
void draw(const Augmentation& augmentation, uint64_t seed, uint64_t epoch, const int64_t* ids,
          int64_t count, int64_t* boxes, int64_t* shifts, uint8_t* flips);

}  // namespace pylatent
