#include "image/jpeg/decode.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>

#include "common/threads.h"
#include "image/jpeg/jpeg.h"

namespace pylatent::image {
namespace {

constexpr std::string_view kSignature = "\xff\xd8\xff";
constexpr auto kTimeSlice = std::chrono::milliseconds(500);

// The memory of one thread's work.
class Decoder {
 public:
  Decoder(const Batch& batch, const Results& results, bool upright)
      : batch_(batch), results_(results), upright_(upright), resizer_(batch.kernel) {}

  Status decode(const Item& item, int64_t image) try {
    const std::string_view file =
        item.is_path ? read(item.text, results_.versions[image]) : item.text;
    if (file.substr(0, kSignature.size()) != kSignature) return Status::for_pillow;
    JpegSource source(file, upright_, huffman_);
    const std::optional<Steps> steps = batch_.steps_of(source, image);
    if (!steps) return Status::for_pillow;
    const int64_t shapes[] = {steps->after.height, steps->after.width,
                              source.is_transposed() ? source.columns : source.rows,
                              source.is_transposed() ? source.rows : source.columns};
    std::copy_n(shapes, 4, results_.shapes + 4 * image);
    if (!batch_.fit(image, source, *steps, resizer_)) return Status::for_pillow;
    source.finish();
    return Status::done;
  } catch (Status status) {
    return status;
  } catch (const std::exception&) {  // of the file system or of memory, which Python can report
    return Status::for_pillow;
  }

 private:
  // Returns nothing of a long file that is no JPEG, since Python reads that again.
  std::string_view read(std::string_view path, io::Version& version) {
    constexpr int64_t kLong = 64 << 10;
    if (path.find('\0') != path.npos) return {};
    const io::File file(path.data(), kMaxFileBytes);
    uint8_t start[kSignature.size()] = {};
    if (file.size() > kLong) {
      io::read_range(file.descriptor(), 0, sizeof start, start);
      if (std::memcmp(start, kSignature.data(), sizeof start)) return {};
    }
    uint8_t* bytes = bytes_.reserve(file.size());
    version = file.read(bytes);
    return {reinterpret_cast<const char*>(bytes), size_t(file.size())};
  }

  const Batch& batch_;
  const Results& results_;
  const bool upright_;
  Scratch bytes_;
  HuffmanDecoder huffman_;
  Resizer resizer_;
};

}  // namespace

int64_t decode_images(const Item* items, int64_t first, bool upright, const Batch& batch,
                      const Results& results) {
  const int64_t count = batch.shape[0];
  const auto deadline = std::chrono::steady_clock::now() + kTimeSlice;
  std::atomic<int64_t> next{first};
  run_parts(std::clamp<int64_t>(count - first, 1, batch.threads), [&](int) {
    const std::unique_ptr<Decoder> decoder(new (std::nothrow) Decoder(batch, results, upright));
    for (int64_t image; (image = next++) < count;) {
      results.statuses[image] = decoder ? decoder->decode(items[image], image) : Status::for_pillow;
      if (std::chrono::steady_clock::now() > deadline) break;
    }
  });
  return std::min(next.load(), count);
}

}  // namespace pylatent::image
