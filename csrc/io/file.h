// Reading files. Errors are thrown as std::system_error.
#pragma once

#include <sys/stat.h>

#include <cstdint>

namespace pylatent::io {

// The `Stamp` of pylatent/io/files.py, and then the content hash.
struct Version {
  int64_t size, mtime_ns, ctime_inode, content_hash;
};

// Reads `size` bytes, or those that the file has from `offset` on, and returns their number.
int64_t read_range(int descriptor, int64_t offset, int64_t size, uint8_t* to);

class File {
 public:
  // Throws ENXIO for a pipe or the like, and EFBIG if it is longer than `max_bytes`.
  File(const char* path, int64_t max_bytes);
  File(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  int64_t size() const { return status_.st_size; }
  // Reads all `size()` bytes. Throws ESTALE if the file changed meanwhile.
  Version read(uint8_t* to) const;

 private:
  explicit File(int descriptor) : descriptor_(descriptor) {}

  const int descriptor_;
  struct stat status_;
};

}  // namespace pylatent::io
