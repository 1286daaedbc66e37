// A JPEG as a source of rows, decoded by libjpeg-turbo.
#pragma once

#include <csetjmp>
#include <cstdio>  // which jpeglib.h needs first

// clang-format off
#include <jpeglib.h>
// clang-format on

#include "image/jpeg/huffman.h"
#include "image/resize/resize.h"

namespace pylatent::image {

// Every method throws a Status if the image cannot be decoded here.
class JpegSource final : public Source {
 public:
  // Reads the header, and allocates nothing that grows with the image.
  JpegSource(std::string_view file, bool upright, HuffmanDecoder& huffman);

  Box start(Box region) override;
  void read(uint8_t* const* to, int count) override;
  // Checks the rest of the data, so that whether a file is damaged does not depend on the crop.
  void finish();

 private:
  struct Decompressor : jpeg_decompress_struct {
    Decompressor() : jpeg_decompress_struct() {}
    Decompressor(const Decompressor&) = delete;
    ~Decompressor() { jpeg_destroy_decompress(this); }
  };

  template <class Call>
  void guarded(Call call);
  [[noreturn]] static void stop(j_common_ptr info, Status status);
  static void on_warning(j_common_ptr info, int level);
  static boolean decode_mcu(j_decompress_ptr info, JBLOCKROW* blocks);
  void check_all_scans_came() const;
  void replace_huffman_decoder(std::string_view data, Box region);

  Decompressor info_;
  jpeg_error_mgr errors_;
  jpeg_progress_mgr progress_;
  std::jmp_buf on_error_;
  Status error_;
  HuffmanDecoder& huffman_;
  bool has_one_scan_;
  int64_t mcu_column_, first_mcu_column_, stop_mcu_column_;
};

}  // namespace pylatent::image
