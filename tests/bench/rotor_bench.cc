// Reads what rotor_baseline.c does, and writes the optimum, the seconds and the instruction set.

#include <iostream>
#include <optional>
#include <vector>

#include "absl/time/clock.h"
#include "core/recompute/rotor.h"

int main() {
  int n = 0;
  int64_t budget = 0;
  std::cin >> n >> budget;
  const auto read = [](auto& list, int length) {
    list.resize(length);
    for (auto& entry : list) std::cin >> entry;
  };
  meshplan::Chain chain;
  read(chain.ftime, n);
  read(chain.btime, n + 1);
  read(chain.x, n + 1);
  read(chain.xbar, n + 1);
  read(chain.ftmp, n);
  read(chain.btmp, n + 1);

  const absl::Time start = absl::Now();
  const std::optional<meshplan::Sequence> sequence = meshplan::Rotor(chain, budget).Fastest(budget);
  const double seconds = absl::ToDoubleSeconds(absl::Now() - start);
  std::cout << sequence.value().Cost(&chain) + chain.btime.back() << " " << seconds << " "
            << meshplan::RotorTable::Target() << "\n";
}
