// Running one task on several cores.
#pragma once

#include <functional>

namespace pylatent {

// Runs task(0) to task(parts - 1) side by side and waits for them. The task must not throw.
void run_parts(int parts, const std::function<void(int)>& task);

// Whether this process is a forked child, in which the OpenMP pool would hang.
bool is_forked();

}  // namespace pylatent
