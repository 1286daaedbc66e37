#pragma once

#include <string>
#include <vector>

#include "preprocess/call.h"

namespace pylatent::cpu {

// How results reach memory. Streaming stores skip the cache: they win once the output outgrows it.
enum class Stores { by_size, cached, streamed };

// The instruction sets that this build has and this CPU runs, fastest first.
std::vector<std::string> instruction_sets();

// `instruction_set` is a position in that list. Streaming needs aligned rows; others are cached.
void preprocess(const Call& call, int instruction_set, int threads, Stores stores);

}  // namespace pylatent::cpu
