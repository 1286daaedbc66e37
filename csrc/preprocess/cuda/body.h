// What one CUDA thread does. Plain C++, so that tests/cpp runs this very code on the host.
//
// Four fifths of the traffic is stores, so threads are laid out by the output: each owns 16 bytes
// of it in each plane, and a warp stores 512 adjoining bytes at once. A thread loads its pixels as
// aligned words where it can; after a shift, or from odd strides, it loads bytes, which L1 merges.
#pragma once

#include <type_traits>

#include "preprocess/call.h"
#include "preprocess/rounding.h"

#ifdef __CUDACC__
#define PYLATENT_UNROLL _Pragma("unroll")
#else
#define PYLATENT_UNROLL
#endif

namespace pylatent::cuda {
namespace {

constexpr int kStoreBytes = 16;
constexpr int kChannelsPerLaunch = 4;

// The constants travel by value: no copy to the device, and nothing for a CUDA graph to outlive.
struct Launch {
  Call call;  // `images` and `out` point at this launch's first channel
  float offset[kChannelsPerLaunch], gain[kChannelsPerLaunch], fill[kChannelsPerLaunch];
  uint64_t threads_per_row, threads;
};

// The output row that a thread works in, and where its pixels come from.
struct Row {
  int64_t image, y;
  int part;               // which of the row's threads this is
  const uint8_t* pixels;  // null if the shift takes the row from outside the image
  int width, dx = 0, box_left = 0, box_right = 0;
  bool mirror;

  PYLATENT_ANYWHERE Row(const Launch& launch, uint64_t thread) {
    const Call& call = launch.call;
    const uint64_t row = thread / launch.threads_per_row;
    part = static_cast<int>(thread - row * launch.threads_per_row);
    image = row / static_cast<uint64_t>(call.height);
    y = row - image * call.height;
    width = static_cast<int>(call.width);
    mirror = call.flips && call.flips[image];

    int64_t source_y = y;
    if (call.shifts) {
      source_y += clamp(call.shifts[2 * image], -call.height, call.height);
      dx = static_cast<int>(clamp(call.shifts[2 * image + 1], -width, width));
    }
    const bool inside = source_y >= 0 && source_y < call.height;
    pixels =
        inside ? call.images + image * call.image_stride + source_y * call.row_stride : nullptr;
    if (call.boxes) {
      const int64_t* edges = call.boxes + 4 * image;
      const int64_t top = edges[0], left = edges[1], bottom = edges[2], right = edges[3];
      box_left = static_cast<int>(clamp(left, 0, width));
      box_right = y >= top && y < bottom ? static_cast<int>(clamp(right, 0, width)) : 0;
    }
  }

  PYLATENT_ANYWHERE int source_column(int x) const { return (mirror ? width - 1 - x : x) + dx; }
  PYLATENT_ANYWHERE bool has_column(int column) const {
    return pixels && column >= 0 && column < width;
  }
  PYLATENT_ANYWHERE bool shows(int x) const {
    return has_column(source_column(x)) && (x < box_left || x >= box_right);
  }
};

// N bytes that are moved with the widest accesses that N allows.
template <int N>
struct alignas(N % 16 == 0  ? 16
               : N % 8 == 0 ? 8
                            : 4) Bytes {
  uint32_t words[(N + 3) / 4];

  static PYLATENT_ANYWHERE bool aligned(uint64_t address) {
    return N % 4 == 0 && address % alignof(Bytes) == 0;
  }
  static PYLATENT_ANYWHERE Bytes at(const uint8_t* from) {
    return *reinterpret_cast<const Bytes*>(from);
  }
  PYLATENT_ANYWHERE uint32_t operator[](int i) const { return words[i / 4] >> i % 4 * 8 & 255; }
};

template <class Out>
PYLATENT_ANYWHERE uint32_t bits_as(float value) {
  if constexpr (std::is_same_v<Out, Half>) {
    return round_to_half(value);
  } else if constexpr (std::is_same_v<Out, BFloat>) {
    return round_to_bfloat(bit_cast<uint32_t>(value));
  } else {
    return bit_cast<uint32_t>(value);
  }
}

template <class Out, int Lanes>
PYLATENT_ANYWHERE void store(Out* to, const float (&values)[Lanes]) {
  if constexpr (Lanes == 1) {
    using Bits = std::conditional_t<sizeof(Out) == 4, uint32_t, uint16_t>;
    *reinterpret_cast<Bits*>(to) = static_cast<Bits>(bits_as<Out>(values[0]));
  } else {
    Bytes<kStoreBytes> packed{};
    PYLATENT_UNROLL
    for (int i = 0; i < Lanes; ++i) {
      packed.words[i * sizeof(Out) / 4] |= bits_as<Out>(values[i]) << i * sizeof(Out) % 4 * 8;
    }
    *reinterpret_cast<Bytes<kStoreBytes>*>(to) = packed;
  }
}

// `Lanes` pixels of C channels to one store per channel. With one lane it serves any output layout.
template <class Out, int Lanes, int C>
struct ByPlanes {
  // The pixels from column `first` on, in the source's order.
  static PYLATENT_ANYWHERE void load(const Call& call, const Row& row, int first,
                                     uint32_t (&bytes)[C][Lanes]) {
    if (Lanes > 1 && row.has_column(first) && row.has_column(first + Lanes - 1)) {
      const uint8_t* from = row.pixels + first * call.pixel_stride;
      const auto address = reinterpret_cast<uint64_t>(from);
      if (call.pixel_stride == C && call.channel_stride == 1 &&
          Bytes<Lanes * C>::aligned(address)) {
        const auto packed = Bytes<Lanes * C>::at(from);
        PYLATENT_UNROLL
        for (int i = 0; i < Lanes * C; ++i) bytes[i % C][i / C] = packed[i];
        return;
      }
      if (call.pixel_stride == 1 &&
          Bytes<Lanes>::aligned(address | (C > 1 ? call.channel_stride : 0))) {
        PYLATENT_UNROLL
        for (int c = 0; c < C; ++c) {
          const auto plane = Bytes<Lanes>::at(from + c * call.channel_stride);
          PYLATENT_UNROLL
          for (int i = 0; i < Lanes; ++i) bytes[c][i] = plane[i];
        }
        return;
      }
    }
    PYLATENT_UNROLL
    for (int i = 0; i < Lanes * C; ++i) {
      const int column = first + i / C;
      bytes[i % C][i / C] =
          row.has_column(column)
              ? row.pixels[column * call.pixel_stride + i % C * call.channel_stride]
              : 0;
    }
  }

  PYLATENT_ANYWHERE void operator()(const Launch& launch, uint64_t thread) const {
    if (thread >= launch.threads) return;
    const Call& call = launch.call;
    const Row row(launch, thread);
    const int x = row.part * Lanes;
    uint32_t bytes[C][Lanes];
    load(call, row, row.source_column(row.mirror ? x + Lanes - 1 : x), bytes);

    const int64_t plane = call.height * call.width, pixel = row.y * call.width + x;
    const bool interleaved = Lanes == 1 && call.channels_last;
    Out* to = static_cast<Out*>(call.out) + row.image * call.channels * plane +
              pixel * (interleaved ? call.channels : 1);
    PYLATENT_UNROLL
    for (int c = 0; c < C; ++c) {
      float values[Lanes];
      PYLATENT_UNROLL
      for (int i = 0; i < Lanes; ++i) {
        const auto byte = static_cast<float>(row.mirror ? bytes[c][Lanes - 1 - i] : bytes[c][i]);
        values[i] =
            ((row.shows(x + i) ? byte : launch.fill[c]) - launch.offset[c]) * launch.gain[c];
      }
      store(to + c * (interleaved ? 1 : plane), values);
    }
  }
};

// `Lanes` adjoining elements of a channels_last row of C channels, to one store.
template <class Out, int Lanes, int C>
struct ByElements {
  // Indexing would put the array in local memory; a chain of selects keeps it in registers.
  static PYLATENT_ANYWHERE float of_channel(const float (&values)[kChannelsPerLaunch],
                                            int channel) {
    float value = values[0];
    PYLATENT_UNROLL
    for (int c = 1; c < C; ++c) value = channel == c ? values[c] : value;
    return value;
  }

  PYLATENT_ANYWHERE void operator()(const Launch& launch, uint64_t thread) const {
    if (thread >= launch.threads) return;
    const Call& call = launch.call;
    const Row row(launch, thread);
    const uint32_t first = row.part * Lanes;
    const int64_t start = first + int64_t{row.dx} * C;

    Bytes<Lanes> bytes{};
    if (call.pixel_stride == C && call.channel_stride == 1 && !row.mirror && row.pixels &&
        start >= 0 && start + Lanes <= call.width * C &&
        bytes.aligned(reinterpret_cast<uint64_t>(row.pixels + start))) {
      bytes = bytes.at(row.pixels + start);
    } else {
      PYLATENT_UNROLL
      for (int i = 0; i < Lanes; ++i) {
        const int column = row.source_column((first + i) / C), c = (first + i) % C;
        if (!row.has_column(column)) continue;
        bytes.words[i / 4] |=
            uint32_t{row.pixels[column * call.pixel_stride + c * call.channel_stride]} << i % 4 * 8;
      }
    }
    float values[Lanes];
    PYLATENT_UNROLL
    for (int i = 0; i < Lanes; ++i) {
      const int c = (first + i) % C;
      const float value =
          row.shows((first + i) / C) ? static_cast<float>(bytes[i]) : of_channel(launch.fill, c);
      values[i] = (value - of_channel(launch.offset, c)) * of_channel(launch.gain, c);
    }
    store(static_cast<Out*>(call.out) + thread * Lanes, values);
  }
};

}  // namespace
}  // namespace pylatent::cuda
