// The bytes of a store's shards on a local disk. No descriptor stays open between calls.
//
// Whatever is missing or unusual only makes a function return false. Python then reads the same
// rows in its slower way, and words any error.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstring>
#include <fstream>
#include <future>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/row_map.h"

namespace pylatent::io {

// How many more shards this process may map. A quarter of Linux's limit is left for other uses.
inline std::atomic<int64_t>& spare_maps() {
  static std::atomic<int64_t> count = [] {
    int64_t limit = 65530;
    std::ifstream("/proc/sys/vm/max_map_count") >> limit;
    return limit / 4 * 3;
  }();
  return count;
}

// How many more bytes this process may keep of the small arrays of shards that are not mapped.
inline std::atomic<int64_t> spare_bytes{256 << 20};
constexpr int64_t kMaxKeptBytes = 64 << 10;

// Some bytes of a shard. `mapped` is their address, or null if they are not in memory.
struct Extent {
  int64_t shard, offset, size;
  const char* mapped;
  char* to = nullptr;  // where they are copied, if not after the extent before
};

// Shards are mapped when first used, and stay so. Once the maps run out, the rest are opened for
// each read: under random reads, replacing one map with another would cost several times as much.
class ShardFiles {
 public:
  // A shard is in the first of `folders` that has it. Its name is `names[offsets[n]:offsets[n+1]]`.
  ShardFiles(std::vector<std::string> folders, std::string_view names, const int64_t* offsets,
             int64_t count)
      : folders_(std::move(folders)),
        names_(names),
        offsets_(offsets),
        count_(count),
        files_(count) {}
  ShardFiles(const ShardFiles&) = delete;

  ~ShardFiles() {
    for (const int64_t shard : mapped_) munmap(files_[shard].mapped, files_[shard].size);
    spare_maps() += mapped_.size();
  }

  int64_t count() const { return count_; }
  const char* mapped(int64_t shard) const { return files_[shard].mapped; }

  // Gives a shard's size and its safetensors header. It must not run on two threads at once.
  bool read_header(int64_t shard, int64_t& size, std::string& header) {
    File& file = files_[shard];
    Opened opened;
    if (!file.mapped) {
      struct stat status;
      if (!open(shard, opened) || fstat(opened.descriptor, &status) || !S_ISREG(status.st_mode))
        return false;
      file.size = status.st_size;
      if (spare_maps() > 0) map(shard, opened.descriptor);
    }
    // Reading costs less than the first fault in a new map.
    const auto part = [&](int64_t offset, int64_t bytes, void* to) {
      const char* from = opened.descriptor < 0 ? file.mapped + offset : nullptr;
      return read({shard, offset, bytes, from}, opened, static_cast<char*>(to));
    };
    int64_t length;
    if (file.size < 8 || !part(0, 8, &length)) return false;
    if (length < 0 || length > std::min<int64_t>(file.size - 8, 100'000'000)) return false;
    size = file.size;
    header.resize(length);
    return part(8, length, header.data());
  }

  // Copies the extents one after another. It changes nothing, so any thread may call it.
  bool copy(const std::vector<Extent>& extents, char* to) const {
    const int64_t unmapped =
        std::count_if(extents.begin(), extents.end(), [](const Extent& x) { return !x.mapped; });
    const size_t parts = std::clamp<int64_t>(unmapped / kOpensPerThread, 1, kMaxThreads);
    const Extent* first = extents.data();
    std::vector<std::future<bool>> others;
    for (size_t part = 1; part < parts; ++part) {
      const Extent* last = extents.data() + extents.size() * part / parts;
      others.push_back(std::async([=] { return copy(first, last, to); }));
      for (; first < last; ++first) to += first->to ? 0 : first->size;
    }
    bool is_read = copy(first, extents.data() + extents.size(), to);
    for (auto& other : others) is_read &= other.get();
    return is_read;
  }

 private:
  // Starting a thread costs as much as about ten reads that each open a file.
  static constexpr int64_t kOpensPerThread = 48, kMaxThreads = 4;

  struct File {
    char* mapped;
    int64_t size;
  };

  struct Opened {
    int64_t shard = -1;
    int descriptor = -1;
    void close() {
      if (descriptor >= 0) ::close(descriptor);
      shard = descriptor = -1;
    }
    ~Opened() { close(); }
  };

  bool copy(const Extent* first, const Extent* last, char* to) const {
    for (Opened opened; first < last; ++first)
      if (!read(*first, opened, first->to ? first->to : std::exchange(to, to + first->size)))
        return false;
    return true;
  }

  bool open(int64_t shard, Opened& opened) const {
    if (opened.shard == shard) return true;
    opened.close();
    const int64_t start = offsets_[shard], stop = offsets_[shard + 1];
    if (start < 0 || stop < start || stop > int64_t(names_.size())) return false;
    for (std::string path : folders_) {
      path.append("/").append(names_.substr(start, stop - start)).append(".safetensors");
      // Without O_NONBLOCK, opening a pipe would hang.
      opened.descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
      if (opened.descriptor < 0) continue;
      opened.shard = shard;
      return true;
    }
    return false;
  }

  void map(int64_t shard, int descriptor) {
    void* address = mmap(nullptr, files_[shard].size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (address == MAP_FAILED) return;
    files_[shard].mapped = static_cast<char*>(address);
    mapped_.push_back(shard);
    --spare_maps();
  }

  bool read(const Extent& extent, Opened& opened, char* to) const {
    if (extent.mapped) return memcpy(to, extent.mapped, extent.size), true;
    if (!open(extent.shard, opened)) return false;
    for (int64_t done = 0, got; done < extent.size; done += got) {
      got = pread(opened.descriptor, to + done, std::min<int64_t>(extent.size - done, 1 << 30),
                  extent.offset + done);
      if (got <= 0) return false;
    }
    return true;
  }

  const std::vector<std::string> folders_;
  const std::string_view names_;
  const int64_t* const offsets_;
  const int64_t count_;
  Zeroed<File> files_;
  std::vector<int64_t> mapped_;
};

// The array of one name in every shard. Its entry in a header is found by its text, which is
// `before_rows`, the number of rows, `after_rows`, and its two offsets.
class ShardArray {
 public:
  ShardArray(ShardFiles& files, std::string before_rows, std::string after_rows, int64_t row_bytes)
      : files_(files),
        before_rows_(std::move(before_rows)),
        after_rows_(std::move(after_rows)),
        row_bytes_(row_bytes),
        entries_(files.count()) {}
  ShardArray(const ShardArray&) = delete;
  ~ShardArray() { spare_bytes += kept_bytes_; }

  // Adds `count` rows to `extents`, as part of the last one if they follow it.
  bool add(Place place, int64_t count, std::vector<Extent>& extents) {
    if (place.shard < 0 || place.shard >= files_.count()) return false;
    Entry& entry = entries_[place.shard];
    if (!entry.offset && !find(place.shard, entry)) return false;
    if (place.row < 0 || count < 0 || place.row > entry.rows - count) return false;
    const int64_t offset = entry.offset + place.row * row_bytes_, size = count * row_bytes_;
    Extent* last = extents.empty() ? nullptr : &extents.back();
    if (last && last->offset + last->size == offset && last->shard == place.shard) {
      last->size += size;
    } else {
      extents.push_back({place.shard, offset, size,
                         entry.values ? entry.values + place.row * row_bytes_ : nullptr});
      __builtin_prefetch(extents.back().mapped);
    }
    return true;
  }

 private:
  struct Entry {
    int64_t offset, rows;
    const char* values;  // if they are mapped or kept
  };

  // Takes a number and then `following` from the start of `text`.
  static bool parse(std::string_view& text, int64_t& number, std::string_view following) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    text.remove_prefix(end - text.data());
    if (error != std::errc() || number < 0 || text.substr(0, following.size()) != following)
      return false;
    text.remove_prefix(following.size());
    return true;
  }

  bool find(int64_t shard, Entry& entry) {
    int64_t size, rows, start, stop, end, bytes;
    std::string header;
    if (!files_.read_header(shard, size, header)) return false;
    const int64_t data = 8 + header.size();
    // The last entry's array ends the file.
    std::string_view text = header;
    text.remove_prefix(text.rfind(',') + 1);
    if (!parse(text, end, "]}}") || end != size - data) return false;
    // After a backslash, the quote would be inside another name.
    const size_t at = header.find(before_rows_);
    if (at == header.npos || at == 0 || header[at - 1] == '\\') return false;
    text = std::string_view(header).substr(at + before_rows_.size());
    if (!parse(text, rows, after_rows_) || !parse(text, start, ",") || !parse(text, stop, "]}"))
      return false;
    if (__builtin_mul_overflow(rows, row_bytes_, &bytes) || bytes != stop - start || stop > end)
      return false;
    const char* file = files_.mapped(shard);
    entry = {data + start, rows, file ? file + data + start : keep(shard, data + start, bytes)};
    return true;
  }

  // Reading a small array once costs little more than reading one of its rows.
  const char* keep(int64_t shard, int64_t offset, int64_t size) {
    if (size > kMaxKeptBytes || size > spare_bytes) return nullptr;
    std::unique_ptr<char[]> values(new char[size]);
    if (!files_.copy({{shard, offset, size, nullptr}}, values.get())) return nullptr;
    spare_bytes -= size;
    kept_bytes_ += size;
    return kept_.emplace_back(std::move(values)).get();
  }

  ShardFiles& files_;
  const std::string before_rows_, after_rows_;
  const int64_t row_bytes_;
  Zeroed<Entry> entries_;
  std::vector<std::unique_ptr<char[]>> kept_;
  int64_t kept_bytes_ = 0;
};

}  // namespace pylatent::io
