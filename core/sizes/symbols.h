// The list that says how each symbol follows from a batch. The planner needs only the bounds, and
// hands the list on to the program. The API's message `Size` describes an entry.

#ifndef MESHPLAN_CORE_SIZES_SYMBOLS_H_
#define MESHPLAN_CORE_SIZES_SYMBOLS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "core/sizes/size.h"

namespace meshplan {

inline constexpr double kMaxSize = 0x1p53;  // A double holds every integer up to this.

struct Symbol {
  enum Op {
    kFree,
    kNumber,
    kProduct,
    kSum,
    kQuotient,
    kFloor,
    kRound,
    kPower,
    kMin,
    kMax,
    kEqual,
    kLess,
    kCount,
    // Only in programs.
    kShare,
    kEnd,
    kPart,
    kParts,
  };

  Op op = kFree;
  std::vector<SymbolId> operands;  // Earlier ones.
  double value = 0;                // For the largest batch.
  std::string name;
  std::vector<Cut> cuts;

  bool operator==(const Symbol&) const = default;
};
using Symbols = std::vector<Symbol>;

// Checks a request's symbols, and computes the values of all but the free ones and the numbers.
absl::Status Evaluate(Symbols& symbols);

// An integer among evaluated symbols, with its products taken apart into digits.
absl::StatusOr<Size> SizeOf(const Symbols& symbols, SymbolId id);

// The id of an equal entry, which is appended if there is none.
SymbolId Intern(const Symbol& symbol, Symbols& symbols);
SymbolId Intern(const Size& size, Symbols& symbols);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SIZES_SYMBOLS_H_
