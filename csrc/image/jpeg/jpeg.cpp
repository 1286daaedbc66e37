#include "image/jpeg/jpeg.h"

#include <jerror.h>

#include <algorithm>

#include "image/jpeg/exif.h"

namespace pylatent::image {
namespace {

// The start of libjpeg's `jpeg_entropy_decoder`, which has been the same in every release. Not
// every system installs the header that declares it.
struct EntropyDecoder {
  void (*start_pass)(j_decompress_ptr);
  boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW*);
};

// Chroma is interpolated from its neighbours, so the edges of a region differ from a full decode's.
constexpr int64_t kChromaMargin = 8;
constexpr int kMaxScans =
    100;  // far more than any encoder writes; Pillow's path has the real limit

}  // namespace

// libjpeg reports an error by a call that must not return.
template <class Call>
void JpegSource::guarded(Call call) {
  if (setjmp(on_error_)) throw error_;
  call();
}

void JpegSource::stop(j_common_ptr info, Status status) {
  JpegSource& self = *static_cast<JpegSource*>(info->client_data);
  self.error_ = status;
  std::longjmp(self.on_error_, 1);
}

// To libjpeg, corrupt data is only a warning, after which it fills in grey.
void JpegSource::on_warning(j_common_ptr info, int level) {
  if (level >= 0) return;
  const int code = info->err->msg_code;
  if (code == JWRN_HIT_MARKER || code == JWRN_MUST_RESYNC) stop(info, Status::truncated);
  stop(info, code == JWRN_HUFF_BAD_CODE ? Status::corrupt : Status::for_pillow);
}

JpegSource::JpegSource(std::string_view file, bool upright, HuffmanDecoder& huffman)
    : huffman_(huffman) {
  info_.err = jpeg_std_error(&errors_), info_.client_data = this;
  errors_.error_exit = [](j_common_ptr info) { stop(info, Status::for_pillow); };
  errors_.emit_message = on_warning;
  progress_.progress_monitor = [](j_common_ptr info) {
    if (j_decompress_ptr(info)->input_scan_number > kMaxScans) stop(info, Status::for_pillow);
  };
  guarded([&] {
    jpeg_create_decompress(&info_);
    jpeg_mem_src(&info_, reinterpret_cast<const uint8_t*>(file.data()), file.size());
    if (upright) jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info_, TRUE);
    has_one_scan_ = !jpeg_has_multiple_scans(&info_);
  });
  rows = info_.image_height, columns = info_.image_width, channels = info_.num_components;
  std::vector<std::string_view> segments;
  for (auto* marker = info_.marker_list; marker; marker = marker->next)
    segments.emplace_back(reinterpret_cast<const char*>(marker->data), marker->data_length);
  const std::optional<int> turn = find_orientation(segments);
  const bool is_lossless = !info_.progressive_mode && info_.Se != DCTSIZE2 - 1;
  if (!turn || rows * columns > kMaxPixels || (channels != 1 && channels != 3) ||
      info_.data_precision != 8 || info_.arith_code || is_lossless)
    throw Status::for_pillow;
  orientation = *turn;
}

Box JpegSource::start(Box region) {
  const std::string_view data(reinterpret_cast<const char*>(info_.src->next_input_byte),
                              info_.src->bytes_in_buffer);
  const int64_t margin = info_.max_h_samp_factor > 1 ? kChromaMargin : 0;
  JDIMENSION left = std::max<int64_t>(region.left - margin, 0);
  JDIMENSION width = std::min(region.left + region.width + margin, columns) - left;
  info_.progress = has_one_scan_ ? nullptr : &progress_;
  guarded([&] {
    jpeg_start_decompress(&info_);  // which reads all of a file that has several scans
    jpeg_crop_scanline(&info_, &left, &width);
  });
  region.left = left, region.width = width;
  has_one_scan_ ? replace_huffman_decoder(data, region) : check_all_scans_came();
  if (region.top) guarded([&] { jpeg_skip_scanlines(&info_, region.top); });
  return region;
}

void JpegSource::check_all_scans_came() const {
  for (int component = 0; component < channels; ++component) {
    const int* missing_bits = info_.progressive_mode ? info_.coef_bits[component] : nullptr;
    if (!info_.comp_info[component].quant_table ||
        (missing_bits && std::count(missing_bits, missing_bits + DCTSIZE2, 0) < DCTSIZE2))
      throw Status::truncated;
  }
}

void JpegSource::replace_huffman_decoder(std::string_view data, Box region) {
  HuffmanDecoder::Scan scan{data,
                            int64_t{info_.MCUs_per_row} * info_.MCU_rows_in_scan,
                            info_.restart_interval,
                            info_.blocks_in_MCU,
                            {}};
  const auto prepared = [](HuffmanTable& table, const JHUFF_TBL* given, bool is_ac) {
    table.prepare(given->bits + 1, given->huffval, is_ac);
    return &table;
  };
  for (int block = 0; block < scan.block_count; ++block) {
    const int component = info_.MCU_membership[block];
    const int dc = info_.cur_comp_info[component]->dc_tbl_no;
    const int ac = info_.cur_comp_info[component]->ac_tbl_no;
    scan.blocks[block] = {prepared(huffman_.dc_tables[dc], info_.dc_huff_tbl_ptrs[dc], false),
                          prepared(huffman_.ac_tables[ac], info_.ac_huff_tbl_ptrs[ac], true),
                          component};
  }
  huffman_.start(scan);
  const int64_t mcu_width = DCTSIZE * (channels == 1 ? 1 : info_.max_h_samp_factor);
  mcu_column_ = 0, first_mcu_column_ = region.left / mcu_width;
  stop_mcu_column_ = (region.left + region.width + mcu_width - 1) / mcu_width;
  reinterpret_cast<EntropyDecoder*>(info_.entropy)->decode_mcu = decode_mcu;
}

boolean JpegSource::decode_mcu(j_decompress_ptr info, JBLOCKROW* blocks) {
  JpegSource& self = *static_cast<JpegSource*>(info->client_data);
  const int64_t column = self.mcu_column_;
  self.mcu_column_ = column + 1 < info->MCUs_per_row ? column + 1 : 0;
  const bool is_wanted = column >= self.first_mcu_column_ && column < self.stop_mcu_column_;
  self.huffman_.decode(is_wanted ? blocks : nullptr);
  if (self.huffman_.status() != Status::done) stop(j_common_ptr(info), self.huffman_.status());
  return TRUE;
}

void JpegSource::read(uint8_t* const* to, int count) {
  guarded([&] {
    for (int done = 0; done < count;)
      done += jpeg_read_scanlines(&info_, const_cast<JSAMPARRAY>(to) + done, count - done);
  });
}

void JpegSource::finish() {
  if (const Status status = has_one_scan_ ? huffman_.finish() : Status::done;
      status != Status::done)
    throw status;
}

}  // namespace pylatent::image
