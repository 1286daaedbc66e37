// The fused kernel, written once over a vector type V (see scalar.h).
//
// Each output is written once: the box and the crop's border are blended in from lane positions,
// not painted afterwards, which lets stores stream. A row is read in place if its layout has a fast
// path, and is otherwise staged as bytes in L1 first.
#pragma once

#include <type_traits>

#include "preprocess/cpu/geometry.h"
#include "preprocess/cpu/plan.h"
#include "preprocess/cpu/scalar.h"
#include "preprocess/cpu/staging.h"

namespace pylatent::cpu {
namespace {

// Input that is read once for each plane: small enough to stay in L2.
constexpr int64_t kBandBytes = 64 << 10;
constexpr uintptr_t kInputAhead = 1024;

// As an integer, because the address may lie past the array.
template <bool ForWriting>
void prefetch(const void* from, uintptr_t ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + ahead), ForWriting,
                     ForWriting ? 2 : 3);
}

template <class V, bool Stream, class Out>
void store(Out* to, typename V::Floats values) {
  const auto narrowed = [&] {
    if constexpr (std::is_same_v<Out, Half>) {
      return V::to_half(values);
    } else if constexpr (std::is_same_v<Out, BFloat>) {
      return V::to_bfloat(values);
    } else {
      return values;
    }
  }();
  if constexpr (Stream) {
    V::stream(to, narrowed);
  } else {
    std::memcpy(to, &narrowed, sizeof narrowed);
  }
}

// How a pass over an image reads and writes.
template <int PixelBytes, int Planes, bool ChannelsLast, bool Stream>
struct Pass {
  static constexpr int pixel_bytes = PixelBytes;  // what one lane loads
  static constexpr int planes = Planes;           // written from each load: 1, or all of them
  static constexpr bool channels_last = ChannelsLast, stream = Stream;
};

// Adjoining output rows that are treated alike.
template <class Out>
struct Run {
  const uint8_t* from;
  int64_t from_stride;
  Out* to;
  int64_t rows, length;
  Span visible, box;
};

// `Spans` says how many of `visible` and `box`, in that order, have to be tested.
template <class V, class P, bool Mirror, int Spans, class Out>
[[gnu::flatten]] void convert_run(const Plan& plan, int64_t channel, Run<Out> run) {
  using Floats = typename V::Floats;
  const int64_t plane = plan.call.height * plan.call.width, table = plan.constants_length;
  const float* const offsets = plan.constants + channel;
  const float *const gains = offsets + table, *const fills = gains + table;
  Floats offset[P::planes], gain[P::planes], fill[P::planes];
  for (int c = 0; c < P::planes; ++c) {
    offset[c] = V::broadcast(offsets[c]);
    gain[c] = V::broadcast(gains[c]);
    fill[c] = V::broadcast(fills[c]);
  }
  const int first_byte = P::planes == 1 ? static_cast<int>(channel) : 0;
  const int64_t last = run.length - V::lanes;
  const uintptr_t ahead = plan.prefetch;

  for (; run.rows > 0; --run.rows, run.to += run.length) {
    each_vector<V>(run.length, [&](int64_t x) {
      const uint8_t* from = run.from + (Mirror ? last - x : x) * P::pixel_bytes;
      auto pixels = V::template load_pixels<P::pixel_bytes>(from);
      if constexpr (Mirror) pixels = V::reverse(pixels);
      if constexpr (V::lanes > 1 && !P::stream) {
        if (ahead && x * sizeof(Out) % kCacheLine < V::lanes * sizeof(Out)) {
          prefetch<false>(from, kInputAhead);
          for (int c = 0; c < P::planes; ++c) prefetch<true>(run.to + c * plane + x, ahead);
        }
      }
      if constexpr (P::channels_last) {
        offset[0] = load<Floats>(offsets + x);
        gain[0] = load<Floats>(gains + x);
        fill[0] = load<Floats>(fills + x);
      }
      const auto positions = V::lane_numbers() + static_cast<uint32_t>(x);
      auto shown = run.visible.holds(positions);
      if constexpr (Spans == 2) shown &= !run.box.holds(positions);
      for (int c = 0; c < P::planes; ++c) {
        Floats values =
            P::pixel_bytes == 1 ? V::to_floats(pixels) : V::channel(pixels, first_byte + c);
        values = (values - offset[c]) * gain[c];
        if constexpr (Spans > 0) values = shown ? values : fill[c];
        store<V, P::stream>(run.to + c * plane + x, values);
      }
    });
    if (run.rows > 1) run.from += run.from_stride;
  }
}

// Picks the loop with the fewest tests: they are a good part of its arithmetic.
template <class V, class P, bool Mirror, class Out>
void convert_simplest(const Plan& plan, int64_t channel, Run<Out> run) {
  const bool cropped = run.visible.length < run.length, boxed = run.box.length > 0;
  if (cropped && boxed) return convert_run<V, P, Mirror, 2>(plan, channel, run);
  if (boxed) run.visible = run.box.complement();
  if (cropped || boxed) return convert_run<V, P, Mirror, 1>(plan, channel, run);
  if (!Mirror && !P::channels_last && run.from_stride == run.length * P::pixel_bytes) {
    run.length *= run.rows;
    run.rows = 1;
  }
  convert_run<V, P, Mirror, 0>(plan, channel, run);
}

// Converts rows [top, bottom) of one image, for the planes from `channel` on.
template <class V, class Out, class P>
void convert_rows(const Plan& plan, int64_t image, int64_t channel, int64_t top, int64_t bottom,
                  uint8_t* staging) {
  const Call& call = plan.call;
  const int64_t channels = P::channels_last ? call.channels : P::pixel_bytes;
  const int64_t scale = P::channels_last ? channels : 1, length = call.width * scale;
  const Geometry geometry(call, image, scale);
  const uint8_t* pixels = call.images + image * call.image_stride;
  if (channels == 1) pixels += channel * call.channel_stride;
  Out* out =
      static_cast<Out*>(call.out) + (image * call.channels + channel) * call.height * call.width;

  const bool packed = call.pixel_stride == channels && (channels == 1 || call.channel_stride == 1);
  const bool dense = call.row_stride == call.width * channels;
  // The rows whose source lies inside the image, and those of them that are read in place. A
  // shifted row reads into the adjoining row, which must exist. Those lanes then take the fill.
  const Span inside = between(-geometry.dy, call.height - geometry.dy, call.height);
  const Span in_place =
      packed && !(P::channels_last && geometry.mirror) && (dense || geometry.dx == 0)
          ? between((geometry.dx < 0) - geometry.dy, call.height - (geometry.dx > 0) - geometry.dy,
                    call.height)
          : Span{};

  for (int64_t y = top, end; y < bottom; y = end) {
    const Span box = geometry.box_rows.holds(y) ? geometry.box_columns : Span{};
    end = geometry.box_rows.next_edge(y, inside.next_edge(y, in_place.next_edge(y, bottom)));
    Run<Out> run{staging, 0, out + y * length, end - y, length, Span{}, box};
    bool mirror = false;
    if (inside.holds(y)) {
      const uint8_t* row = pixels + (y + geometry.dy) * call.row_stride;
      run.visible = geometry.visible_columns;
      if (in_place.holds(y)) {
        run.from = row + geometry.dx * channels;
        run.from_stride = call.row_stride;
        mirror = geometry.mirror;
      } else {
        // Several rows at once: loading bytes that were stored an instant ago stalls.
        run.from_stride = call.width * channels;
        run.rows = clamp(kStagingBytes / run.from_stride, 1, run.rows);
        end = y + run.rows;
        for (int64_t r = 0; r < run.rows; ++r) {
          stage_row<V>(call, row + r * call.row_stride, channels, geometry.dx, geometry.mirror,
                       staging + r * run.from_stride);
        }
      }
    }
    if (mirror) {  // never for channels_last, whose mirrored rows are staged
      convert_simplest<V, P, !P::channels_last>(plan, channel, run);
    } else {
      convert_simplest<V, P, false>(plan, channel, run);
    }
  }
}

// Interleaved pixels to planes. Cached stores are fastest with all planes in flight; streaming
// ones only in one unbroken sequence, so there a band of rows is read again for each plane.
template <class V, class Out, int C, bool Stream>
void split_planes(const Plan& plan, int64_t image, int64_t top, int64_t bottom, uint8_t* staging) {
  if constexpr (Stream) {
    const int64_t band = kBandBytes / (plan.call.width * C) + 1;
    for (int64_t y = top; y < bottom; y += band) {
      for (int c = 0; c < C; ++c) {
        convert_rows<V, Out, Pass<C, 1, false, true>>(plan, image, c, y, clamp(y + band, y, bottom),
                                                      staging);
      }
    }
  } else {
    convert_rows<V, Out, Pass<C, C, false, false>>(plan, image, 0, top, bottom, staging);
  }
}

template <class V, class Out, bool Stream>
void convert_images(const Plan& plan, int64_t first, int64_t last, uint8_t* staging) {
  const Call& call = plan.call;
  for (int64_t image = first / call.height; image * call.height < last; ++image) {
    const int64_t top = clamp(first - image * call.height, 0, call.height);
    const int64_t bottom = clamp(last - image * call.height, 0, call.height);
    if (call.channels_last) {
      convert_rows<V, Out, Pass<1, 1, true, Stream>>(plan, image, 0, top, bottom, staging);
    } else if (call.channels == 3 && call.pixel_stride != 1) {
      split_planes<V, Out, 3, Stream>(plan, image, top, bottom, staging);
    } else if (call.channels == 4 && call.pixel_stride != 1) {
      split_planes<V, Out, 4, Stream>(plan, image, top, bottom, staging);
    } else {
      for (int64_t c = 0; c < call.channels; ++c) {
        convert_rows<V, Out, Pass<1, 1, false, Stream>>(plan, image, c, top, bottom, staging);
      }
    }
  }
}

template <class V, class Out>
void convert_batch(const Plan& plan, int64_t first, int64_t last, uint8_t* staging) {
  if constexpr (V::can_stream) {
    if (plan.stream) {
      convert_images<V, Out, true>(plan, first, last, staging);
      return V::finish_streaming();
    }
  }
  convert_images<V, Out, false>(plan, first, last, staging);
}

template <class V>
void run(const Plan& plan, int64_t first, int64_t last, uint8_t* staging) {
  switch (plan.call.dtype) {
    case DType::float32:
      return convert_batch<V, float>(plan, first, last, staging);
    case DType::float16:
      return convert_batch<V, Half>(plan, first, last, staging);
    case DType::bfloat16:
      return convert_batch<V, BFloat>(plan, first, last, staging);
  }
}

}  // namespace
}  // namespace pylatent::cpu
