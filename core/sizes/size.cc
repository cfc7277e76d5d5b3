#include "core/sizes/size.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>

#include "absl/algorithm/container.h"

namespace meshplan {
namespace {

Digits SortedSymbols(const Size& size) {
  Digits symbols = size.digits();
  absl::erase_if(symbols, [](const Digit& digit) { return !digit.varies(); });
  std::ranges::sort(symbols, [](const Digit& a, const Digit& b) {
    return std::tie(a.symbol, a.cuts) < std::tie(b.symbol, b.cuts);
  });
  return symbols;
}

// Takes those of `removed` out of `symbols`, once each, and returns them.
Digits TakeSymbols(Digits& symbols, const Digits& removed) {
  Digits taken;
  for (const Digit& digit : removed) {
    const auto* found = absl::c_find(symbols, digit);
    if (found == symbols.end()) continue;
    taken.push_back(digit);
    symbols.erase(found);
  }
  return taken;
}

}  // namespace

Size::Size(const Digits& digits) {
  for (const Digit& digit : digits) bound_ *= digit.bound;
  if (std::ranges::none_of(digits, &Digit::varies)) return;
  for (const Digit& digit : digits) {
    if (!digit.varies() && !digits_.empty() && !digits_.back().varies()) {
      digits_.back().bound *= digit.bound;
    } else if (digit != Digit()) {
      digits_.push_back(digit);
    }
  }
}

Digits Size::digits() const {
  Digits digits(digits_.begin(), digits_.end());
  if (!varies() && bound_ != 1) digits.emplace_back().bound = bound_;
  return digits;
}

int64_t Size::coefficient() const {
  int64_t product = varies() ? 1 : bound_;
  for (const Digit& digit : digits_) product *= digit.varies() ? 1 : digit.bound;
  return product;
}

bool Size::Divides(const Size& other) const {
  if (coefficient() == 0 || other.coefficient() % coefficient() != 0) return false;
  if (!varies()) return true;
  Digits symbols = SortedSymbols(other);
  const Digits own = SortedSymbols(*this);
  return TakeSymbols(symbols, own).size() == own.size();
}

Size operator*(const Size& a, const Size& b) {
  if (!a.varies() && !b.varies()) return a.bound_ * b.bound_;
  Digits digits = a.digits();
  absl::c_move(b.digits(), std::back_inserter(digits));
  return Size(digits);
}

Size operator/(const Size& a, const Size& b) {
  if (!a.varies()) return a.bound_ / b.bound_;
  Digits digits = SortedSymbols(a);
  TakeSymbols(digits, SortedSymbols(b));
  digits.push_back({a.coefficient() / b.coefficient()});
  return Size(digits);
}

Size Gcd(const Size& a, const Size& b) {
  const int64_t number = std::gcd(a.coefficient(), b.coefficient());
  if (!a.varies() || !b.varies()) return number;
  Digits symbols = SortedSymbols(a);
  return Size(TakeSymbols(symbols, SortedSymbols(b))) * number;
}

Size Elements(const Sizes& shape) { return absl::c_accumulate(shape, Size(), std::multiplies()); }

bool operator==(const Size& a, const Size& b) {
  if (a.bound_ != b.bound_ || a.varies() != b.varies()) return false;
  return a.digits_ == b.digits_ ||
         (a.coefficient() == b.coefficient() && SortedSymbols(a) == SortedSymbols(b));
}

}  // namespace meshplan
