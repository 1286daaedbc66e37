// Random calls on every instruction set that this CPU runs. Prints the sets.
#include <cstdio>

#include "cases.h"
#include "preprocess/cpu/preprocess.h"

int main(int argc, char** argv) {
  const int cases = argc > 1 ? std::atoi(argv[1]) : 1000;
  const std::vector<std::string> sets = cpu::instruction_sets();
  for (int number = 0; number < cases; ++number) {
    const Case made = random_case(number % 100 == 99);
    const std::vector<uint8_t> expected = expected_bytes(made.call);
    const size_t misalignment = one_of({0, 0, 4});
    for (size_t set = 0; set < sets.size(); ++set) {
      for (const cpu::Stores stores : {cpu::Stores::cached, cpu::Stores::streamed}) {
        const auto run = [&](const Call& call) { cpu::preprocess(call, set, 3, stores); };
        if (!gives(expected, made.call, misalignment, run)) {
          std::printf("case %d is wrong on %s\n", number, sets[set].c_str());
          return 1;
        }
      }
    }
  }
  for (const std::string& name : sets) std::printf("%s\n", name.c_str());
}
