// Decodes JPEGs of its own making, whole, cut and mutated. Prints how many came to each status.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

// clang-format off
#include <jpeglib.h>
// clang-format on

#include "image/jpeg/decode.h"

using namespace pylatent::image;
using Bytes = std::vector<uint8_t>;

namespace {

std::mt19937 generator;
int64_t below(int64_t bound) { return generator() % bound; }

Bytes random_jpeg(int rows, int columns) {
  jpeg_compress_struct info;
  jpeg_error_mgr errors;
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  uint8_t* memory = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &memory, &size);
  info.image_height = rows, info.image_width = columns;
  info.input_components = 3, info.in_color_space = JCS_RGB;
  jpeg_set_defaults(&info);
  jpeg_set_colorspace(&info, below(5) ? JCS_YCbCr : JCS_GRAYSCALE);
  jpeg_set_quality(&info, below(3) ? 25 + below(76) : 100, TRUE);
  info.comp_info[0].h_samp_factor = 1 + below(4), info.comp_info[0].v_samp_factor = 1 + below(2);
  info.optimize_coding = below(2), info.restart_interval = below(3) ? 0 : 1 + below(9);
  static const jpeg_scan_info kScanForEach[] = {
      {1, {0}, 0, 63, 0, 0}, {1, {1}, 0, 63, 0, 0}, {1, {2}, 0, 63, 0, 0}};
  if (const int kind = below(8); kind < 2)
    jpeg_simple_progression(&info);
  else if (kind == 2)
    info.scan_info = kScanForEach, info.num_scans = info.num_components;
  jpeg_start_compress(&info, TRUE);
  const uint8_t exif[] = "Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x01\0\0\0\0\0\0";
  jpeg_write_marker(&info, JPEG_APP0 + 1, exif, sizeof exif);
  Bytes row(3 * columns);
  for (const int noise = 1 << below(9); info.next_scanline < info.image_height;) {
    for (size_t at = 0; at < row.size(); ++at) row[at] = at + 3 * info.next_scanline + below(noise);
    uint8_t* start = row.data();
    jpeg_write_scanlines(&info, &start, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  const Bytes file(memory, memory + size);
  std::free(memory);
  return file;
}

// A crop of what libjpeg gives by itself.
Bytes plainly_decoded(const Bytes& file, const int64_t* corners) {
  jpeg_decompress_struct info;
  jpeg_error_mgr errors;
  info.err = jpeg_std_error(&errors);
  jpeg_create_decompress(&info);
  jpeg_mem_src(&info, file.data(), file.size());
  jpeg_read_header(&info, TRUE);
  info.out_color_space = JCS_RGB;
  jpeg_start_decompress(&info);
  Bytes row(3 * info.output_width), crop;
  for (int64_t y = 0; y < corners[2]; ++y) {
    uint8_t* start = row.data();
    jpeg_read_scanlines(&info, &start, 1);
    if (y >= corners[0]) crop.insert(crop.end(), start + 3 * corners[1], start + 3 * corners[3]);
  }
  jpeg_destroy_decompress(&info);
  return crop;
}

Bytes damaged(Bytes file) {
  for (int changes = 1 + below(3); changes && file.size() > 4; --changes) {
    // Half of the changes fall in the headers.
    const auto at = file.begin() + below(std::min<int64_t>(file.size(), below(2) ? 700 : 1 << 30));
    const auto end = at + std::min<int64_t>(file.end() - at, 1 + below(80));
    switch (below(8)) {
      case 0:
        file.erase(at, file.end());
        break;
      case 1:
        file.erase(at, file.end()), file.insert(file.end(), {0xff, 0xd9});
        break;
      case 2:
        file.erase(at, end);
        break;
      case 3:
        std::fill(at, end, below(2) * 255);
        break;
      case 4:
        file.insert(at, {0xff, uint8_t(0xc0 + below(48))});
        break;
      case 5:
        *at = below(18);
        break;
      default:
        *at ^= 1 << below(8);
    }
  }
  return Bytes(file.begin(), file.end());  // of its exact size
}

Status decode(const Bytes& file, const Rule& rule, const Crops& crops, Bytes& out) {
  out = Bytes(rule.height * rule.width * rule.channels);
  const Batch batch{
      rule, crops, out.data(), {1, rule.height, rule.width, rule.channels}, *kernels()[0].second,
      1};
  const Item item{{reinterpret_cast<const char*>(file.data()), file.size()}, false};
  Status status;
  int64_t shape[4];
  decode_images(&item, 0, true, batch, {&status, shape, nullptr});
  return status;
}

}  // namespace

int main(int, char** arguments) {
  int counts[4] = {};
  for (int64_t trial = 0; trial < std::atoi(arguments[1]); ++trial) {
    const int64_t rows = 1 + below(100), columns = 1 + below(100);
    const Bytes file = random_jpeg(rows, columns);
    const int64_t top = below(rows), left = below(columns);
    const int64_t height = 1 + below(rows - top), width = 1 + below(columns - left);
    const int64_t corners[] = {top, left, top + height, left + width};
    Rule rule{height, width, 3, Fit::squash, Filter::bilinear, 1, false, PassOrder::pillow_13};
    Bytes out;
    if (decode(file, rule, {corners}, out) != Status::done || out != plainly_decoded(file, corners))
      return std::printf("a valid file differs from libjpeg's in trial %d\n", int(trial));
    for (int copy = 0; copy < 20; ++copy) {
      rule.height = 1 + below(40), rule.width = 1 + below(40), rule.channels = 1 + 2 * below(2);
      rule.filter = Filter(below(6));
      ++counts[int(
          decode(damaged(file), rule, {nullptr, &trial, 0, uint64_t(copy), 0.08, 1}, out))];
    }
  }
  for (const int count : counts) std::printf("%d\n", count);
}
