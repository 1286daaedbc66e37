#include "common/threads.h"

#ifdef _OPENMP
#include <pthread.h>

#include <fstream>
#include <sstream>
#include <string>
#else
#include <future>
#include <vector>
#endif

namespace pylatent {

#ifdef _OPENMP
namespace {

// For a worker that imports this module only after the fork, too late for pthread_atfork.
bool forked_before_import() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line, skipped;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return flags & kForkedWithoutExec;
}

// A forked child has OpenMP's pool but not its threads, and would wait for them forever.
bool forked = [] {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return forked_before_import();
}();

}  // namespace

bool is_forked() { return forked; }

void run_parts(int parts, const std::function<void(int)>& task) {
  if (parts == 1 || forked) {
    for (int part = 0; part < parts; ++part) task(part);
    return;
  }
#pragma omp parallel for num_threads(parts) schedule(static)
  for (int part = 0; part < parts; ++part) task(part);
}
#else
bool is_forked() { return false; }

void run_parts(int parts, const std::function<void(int)>& task) {
  std::vector<std::future<void> > others;
  for (int part = 1; part < parts; ++part)
    others.push_back(std::async(std::launch::async, task, part));
  task(0);
}
#endif

}  // namespace pylatent
