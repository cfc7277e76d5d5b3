// Sizes that differ between batches.
//
// A graph is planned for its largest batch, and runs at each batch's own sizes. So every number in
// a graph is that of the largest batch, its *bound*, and a `Size` beside it says what it is for any
// other. A size is a product of *digits*, each a number or a symbol. Tokens that were flattened
// from (rows, length), with three results for each, have the digits
//
//     rows  length  3
//
// Digits are in order, major first, so that a split of the dimension is a split of one digit. A
// number divides evenly among devices. A symbol does so at its bound, and unevenly otherwise.

#ifndef MESHPLAN_CORE_SIZES_SIZE_H_
#define MESHPLAN_CORE_SIZES_SIZE_H_

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"

namespace meshplan {

using SymbolId = int;  // An index into a graph's `Symbols`.

// One mesh axis's split of a symbol. `blocks` is as in a `Split`, but counts within the symbol.
struct Cut {
  int axis = 0;
  int64_t blocks = 1;
  auto operator<=>(const Cut&) const = default;
};

struct Digit {
  static constexpr SymbolId kNumber = -1;

  int64_t bound = 1;
  SymbolId symbol = kNumber;
  // In a program, it is the device's share of the symbol under these, by ascending axis.
  absl::InlinedVector<Cut, 2> cuts;
  // It is the index after that share, for which the last device's is the bound.
  bool is_end = false;

  bool varies() const { return symbol != kNumber; }
  bool operator==(const Digit&) const = default;
};
using Digits = absl::InlinedVector<Digit, 3>;

class Size {
 public:
  Size(int64_t number = 1) : bound_(number) {}  // NOLINT(google-explicit-constructor)
  explicit Size(const Digits& digits);

  int64_t bound() const { return bound_; }
  bool varies() const { return !digits_.empty(); }

  // Adjacent numbers are one digit, and 1 is none.
  Digits digits() const;

  // The product of the digits that are numbers.
  int64_t coefficient() const;

  // Whether `other` is a multiple of this for every batch.
  bool Divides(const Size& other) const;

  // The digits of `a`, then those of `b`.
  friend Size operator*(const Size& a, const Size& b);

  // Without the digits of `b`, which must divide it. Its symbols come first, by their ids.
  friend Size operator/(const Size& a, const Size& b);

  // The greatest size that divides both, with its digits in that same order.
  friend Size Gcd(const Size& a, const Size& b);

  // Whether they are equal for every batch, whatever the order of their digits.
  friend bool operator==(const Size& a, const Size& b);

 private:
  int64_t bound_ = 1;
  std::vector<Digit> digits_;  // Empty for a number.
};

using Sizes = std::vector<Size>;  // The dimensions of a tensor.

Size Elements(const Sizes& shape);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SIZES_SIZE_H_
