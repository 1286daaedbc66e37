// The CUDA kernel's own dispatch and per-thread code, run on the host over every thread of each
// grid. Prints how many different kernels that reached.
#include <sys/mman.h>

#include <cstdio>
#include <set>
#include <typeindex>

#include "cases.h"
#include "preprocess/cuda/dispatch.h"

namespace {

std::set<std::type_index> kernels_run;

uint64_t grid_size(const cuda::Launch& launch) {
  return cuda::blocks_for(launch) * cuda::kBlockThreads;
}

void run_whole_grid(const Call& call) {
  cuda::dispatch(call, [](auto body, const cuda::Launch& launch) {
    kernels_run.insert(typeid(body));
    for (uint64_t thread = 0; thread < grid_size(launch); ++thread) body(launch, thread);
  });
}

// Over 2^32 threads, bytes and elements. Only the last blocks run, so few pages become real.
bool last_row_of_a_huge_batch_is_right(bool channels_last) {
  const float constants[] = {1, 2, 3, 0.5, 0.25, 2, 0, 0, 0};
  const int64_t count = 70'000, side = 512, image = side * side * 3, size = count * image;
  const auto reserve = [](int64_t bytes) {
    return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                -1, 0);
  };
  auto* images = static_cast<uint8_t*>(reserve(size));
  auto* out = static_cast<float*>(reserve(4 * size));
  for (int64_t at = size - side * 3; at < size; ++at)
    images[at] = static_cast<uint8_t>(random_bits());
  const Call call{images,    count,   side,    side,    3,   image,          side * 3,     3, 1,
                  constants, nullptr, nullptr, nullptr, out, DType::float32, channels_last};
  cuda::dispatch(call, [](auto body, const cuda::Launch& launch) {
    for (uint64_t back = 1; back <= 1024; ++back) body(launch, grid_size(launch) - back);
  });
  for (int64_t c = 0; c < 3; ++c) {
    for (int64_t x = 0; x < side; ++x) {
      const int64_t pixel = (side - 1) * side + x;
      const int64_t at = size - image + (channels_last ? pixel * 3 + c : c * side * side + pixel);
      if (out[at] != formula(call, count - 1, c, side - 1, x)) return false;
    }
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  const int cases = argc > 1 ? std::atoi(argv[1]) : 1000;
  for (int number = 0; number < cases; ++number) {
    const Case made = random_case(number % 100 == 99);
    if (!gives(expected_bytes(made.call), made.call, one_of({0, 0, 0, 4}), run_whole_grid)) {
      std::printf("case %d is wrong\n", number);
      return 1;
    }
  }
  if (!last_row_of_a_huge_batch_is_right(false) || !last_row_of_a_huge_batch_is_right(true)) {
    std::printf("a huge batch is wrong\n");
    return 1;
  }
  std::printf("%zu\n", kernels_run.size());
}
