#include "io/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "io/xxh3.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

namespace pylatent::io {
namespace {

[[noreturn]] void fail(int code) { throw std::system_error(code, std::generic_category()); }

template <class Call>
auto checked(Call call) {
  for (;;) {
    if (const auto result = call(); result >= 0) return result;
    if (errno != EINTR) fail(errno);
  }
}

uint64_t nanoseconds(timespec time) { return time.tv_sec * uint64_t{1'000'000'000} + time.tv_nsec; }

}  // namespace

int64_t read_range(int descriptor, int64_t offset, int64_t size, uint8_t* to) {
  int64_t done = 0;
  for (int64_t got = 1; got && done < size; done += got)
    got = checked([&] { return pread(descriptor, to + done, size - done, offset + done); });
  return done;
}

// Without O_NONBLOCK, opening a pipe would hang.
File::File(const char* path, int64_t max_bytes)
    : File(checked([path] { return open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC); })) {
  checked([this] { return fstat(descriptor_, &status_); });
  if (!S_ISREG(status_.st_mode)) fail(ENXIO);
  if (size() > max_bytes) fail(EFBIG);
}

File::~File() { close(descriptor_); }

Version File::read(uint8_t* to) const {
  const int64_t got = read_range(descriptor_, 0, size(), to);
  const uint64_t mtime = nanoseconds(status_.st_mtim);
  struct stat after;
  checked([&] { return fstat(descriptor_, &after); });
  if (got != size() || after.st_size != size() || nanoseconds(after.st_mtim) != mtime) fail(ESTALE);
  const std::string identity = std::to_string(static_cast<int64_t>(nanoseconds(status_.st_ctim))) +
                               ' ' + std::to_string(status_.st_ino);
  const uint64_t hash = xxh3(reinterpret_cast<const uint8_t*>(identity.data()), identity.size());
  return {size(), static_cast<int64_t>(mtime & INT64_MAX), static_cast<int64_t>(hash >> 1 | 1),
          static_cast<int64_t>(xxh3(to, size()))};
}

}  // namespace pylatent::io
